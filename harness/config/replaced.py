"""Settings that take another's place: `+engine.args` adds to it, and whatever does not reach the engine is named."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import Override

from harness.config.engine_args import flags_of, words_of
from harness.config.override_line import MAX_CELLS, axis_lines, value_of
from harness.core.cell import Cell
from harness.core.serve_command import adds_up
from harness.engine.command import serve_command
from harness.util.errors import UsageError

SET_AT_LAUNCH = ("--host", "--port", "--served-model-name")


def _as_text(args: Any) -> str:
    """A string is not split, since it may hold an interpolation that stands for several words."""
    return args if isinstance(args, str) else shlex.join(words_of(args))


def _dropped(before: Sequence[Any], after: Sequence[Any]) -> list[str]:
    """The flags that some value before has, and some value after lacks."""
    flags_after = [dict(flags_of(words_of(args))) for args in after]
    dropped = []
    for args in before:
        for flag, value in flags_of(words_of(args)):
            if not all(flag in flags for flags in flags_after):
                dropped.append(f"{flag} {value}".strip())
    return list(dict.fromkeys(dropped))


def combined_args(preset_args: Any, overrides: Sequence[Override]) -> tuple[list[Any], list[str]]:
    """The values of `engine.args` after these overrides of it, and a note for each override that drops flags."""
    values = [preset_args]
    notes = []
    for override in overrides:
        key = override.key_or_group
        given = [value_of(line) for line in axis_lines(override)]
        count = len(given) * len(values) if override.is_add() else len(given)
        if not 0 < count <= MAX_CELLS:
            raise UsageError(f"{key} has no value, or more than the limit of {MAX_CELLS} cells")
        if override.is_add():
            values = [f"{_as_text(first)} {_as_text(added)}".strip() for first in values for added in given]
            continue
        if dropped := _dropped(values, given):
            notes.append(f"{key}= drops the flags set before it: {', '.join(dropped)}. +{key}= adds to them.")
        values = given
    return values, notes


def overruled(cell: Cell) -> Iterator[str]:
    """A note for each setting of this cell that its engine will not follow."""
    command = serve_command(cell)
    values: dict[str, str] = {}
    for flag, value in flags_of(command.args):
        if flag in SET_AT_LAUNCH:
            yield f"{flag} is ignored: the harness sets it for each server."
        elif values.get(flag, value) != value and not adds_up(flag):
            yield f"{flag} is given twice: vLLM takes {value} and drops {values[flag]}."
        values[flag] = value
    for name, value in serve_command(replace(cell, env={})).env.items():
        if name != "PYTHONPATH" and command.env[name] != value:
            yield f"engine.env.{name}={command.env[name]} replaces the cell's own {name}={value}."
    if cell.pool_tokens and cell.platform != "cpu":
        yield "engine.pool_tokens is ignored on a GPU."
