"""Builds the parser, with each command's arguments derived from the signature of its function."""

import argparse
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from types import NoneType
from typing import Any, TypeVar, get_args

from harness.cli.help import FLAGS, SHARED_FLAGS, sweep_help
from harness.util.text import printable

R = TypeVar("R")
Run = Callable[..., int]

PARSER = argparse.ArgumentParser(
    prog="kvharness",
    description="Accuracy-regression benchmarking for vLLM's paged KV cache.",
    epilog="Exit codes: 0 nothing wrong, 1 a regression, 2 bad usage or input, 3 no verdict.",
)
PARSER.add_argument("--version", action="version", version=version("kvharness"))
SUBCOMMANDS = PARSER.add_subparsers(dest="command", required=True)

SPELLINGS = {"shots": ["--shots", "--num-fewshot"], "from_file": ["--from"], "multirun": ["-m", "--multirun"]}
ALWAYS_FLAGS = ("against", "out")  # The API also takes these by position.
METAVARS = {
    **dict.fromkeys(("checkout", "config_dir", "tracer"), "DIR"),
    "base": "REV",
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


def _add_parameters(parser: argparse.ArgumentParser, function: Callable[..., Any], helps: Mapping[str, str]) -> None:
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "quiet" or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY or name in ALWAYS_FLAGS:
            _add_flag(parser, parameter, helps.get(name, ""))
            continue
        count = None if parameter.default is parameter.empty else "?"
        if parameter.kind is parameter.VAR_POSITIONAL:
            count = "*"
        parser.add_argument(name, nargs=count, metavar=name.upper(), help=helps.get(name))


def call(function: Callable[..., R], args: argparse.Namespace, **keywords: Any) -> R:
    """Calls the function with the arguments that were typed, so that its own defaults hold for the others."""
    bound = inspect.signature(function).bind_partial(**keywords)
    for name in bound.signature.parameters:
        if name in args:
            bound.arguments[name] = getattr(args, name)
    return function(*bound.args, **bound.kwargs)


def command(api_function: Callable[..., Any] | None = None, *own_flags: str) -> Callable[[Run], Run]:
    """Registers a command under its function's name.

    It gets the parsed arguments of `api_function`, and `own_flags`, which that function does not know.
    Without one, it takes its own parameters.
    """

    def register(run: Run) -> Run:
        name = run.__name__.lstrip("_")
        parser = SUBCOMMANDS.add_parser(
            name, help=run.__doc__, description=run.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        helps = SHARED_FLAGS | FLAGS.get(name, {})
        _add_parameters(parser, api_function or run, helps)
        for flag in own_flags:
            spellings = SPELLINGS.get(flag, [f"--{flag}"])
            parser.add_argument(*spellings, action="store" if flag == "model" else "store_true", help=helps[flag])
        if name in ("verify", "sweep", "nightly"):
            parser.epilog = sweep_help()
        parser.set_defaults(run=run if api_function else partial(call, run))
        return run

    return register


def show(text: str = "") -> None:
    """Prints text that may come from a server or a file, with its control characters spelled out."""
    print(printable(text), flush=True)
