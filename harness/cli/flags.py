"""Derives a command's arguments from the signature of its function in the API."""

import argparse
import inspect
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, TypeVar, get_args

from harness.util.text import printable

R = TypeVar("R")

SPELLINGS = {"shots": ["--shots", "--num-fewshot"], "from_file": ["--from"]}
ALWAYS_FLAGS = ("against", "out")  # The API also takes these by position.
METAVARS = {
    **dict.fromkeys(("out", "config_dir", "tracer"), "DIR"),
    **dict.fromkeys(("block_size", "kernel_block_size", "max_model_len", "max_tokens"), "TOKENS"),
    **dict.fromkeys(("system_instruction", "think_end_token"), "TEXT"),
    **dict.fromkeys(("chat_template_args", "gen_kwargs"), "ARGS"),
    **{"against": "URL_OR_RUN", "floor": "URL", "from_file": "FILE", "serve": "COMMAND", "timeout": "SECONDS"},
}


def _add_flag(parser: argparse.ArgumentParser, parameter: inspect.Parameter, help_text: str) -> None:
    name = parameter.name
    flags = SPELLINGS.get(name, ["--" + name.replace("_", "-")])
    types = set(get_args(parameter.annotation) or [parameter.annotation]) - {NoneType}
    options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "help": help_text}
    if types != {bool}:
        options["type"] = types.pop() if types in ({int}, {float}) else str
        options["metavar"] = METAVARS.get(name)
        options["required"] = parameter.default is parameter.empty
        if parameter.default not in (None, parameter.empty):
            options["help"] += f" (default: {parameter.default})"
    elif parameter.default is None:
        options["action"] = argparse.BooleanOptionalAction
    elif parameter.default:
        flags = [flags[0].replace("--", "--no-")]
        options["action"] = "store_false"
    else:
        options["action"] = "store_true"
    parser.add_argument(*flags, **options)


def add_flags(parser: argparse.ArgumentParser, function: Callable[..., Any], helps: Mapping[str, str]) -> None:
    """Adds an argument for each parameter but `quiet`. `helps` describes them by name."""
    for name, parameter in inspect.signature(function).parameters.items():
        help_text = helps.get(name, "")
        if name == "quiet" or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY or name in ALWAYS_FLAGS:
            _add_flag(parser, parameter, help_text)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            parser.add_argument(name, nargs="*", metavar=name.upper(), help=help_text)
        elif parameter.default is parameter.empty:
            parser.add_argument(name, metavar=name.upper(), help=help_text)
        else:
            parser.add_argument(name, nargs="?", metavar=name.upper(), help=help_text)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def call(function: Callable[..., R], args: argparse.Namespace, **keywords: Any) -> R:
    """Calls the function with the arguments that were typed, so that its own defaults hold for the others."""
    positional = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional = getattr(args, name)
        elif name in args:
            keywords[name] = getattr(args, name)
    return function(*positional, **keywords)


def show(text: str = "") -> None:
    """Prints text that may come from a server or a file, with its control characters spelled out."""
    print(printable(text), flush=True)
