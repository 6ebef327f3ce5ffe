"""Expands overrides and presets into a grid of checked cells, with their baselines."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from harness.config.baselines import SHARED_WITH_BASELINE, BaselineGroup, baseline_and_floor
from harness.config.cells import Values, make_cell
from harness.config.compose import CommandLine, Composed, compose, config_errors, read_command_line
from harness.config.effects import has_effect, overruled_notes, refuse_unused, why_unused
from harness.config.engine_args import dropped_flags, words_of
from harness.config.keys import ARGS, CELL_KEYS, checked, dotted, is_cell_key, is_section, spelled, without_overlay
from harness.config.override_line import MAX_CELLS, axis_values, literal, literal_text, parse_axis, parse_override
from harness.config.presets import AXES
from harness.config.schema import SweepConfig
from harness.core.cell import NONE, Cell
from harness.core.faults import FAULTS
from harness.core.settings import TRACER
from harness.store.records import NO_QUESTIONS, Entry
from harness.util.errors import UsageError
from harness.util.installation import CONF

__all__ = ["CONF", "Grid", "expand", "literal", "trigger_overrides"]

ONE_CELL = ("backend=auto", "block_size=auto", "padding=none")
# Its own name keeps verify from replacing a sweep's run. Nothing is reused, so that any edit is tested.
VERIFY_DEFAULTS = ("name=verify", "remeasure=true")
# These say what to verify, and leave the choice of cells to the platform's `verify_parts`.
KEEP_VERIFY_PARTS = ("model", "dataset", "devices", "engine.python", "engine.env.")

Axis = dict[str, Values]  # Each override of one value, and the values that it sets.


@dataclass(frozen=True)
class Grid:
    """Holds the cells that a command line asks for.

    An entry has no `id` yet, and its `exam_id` names its dataset. `entries` has no baselines, and an entry
    that has only the tracer is in no group.
    """

    config: SweepConfig
    entries: tuple[Entry, ...]
    groups: tuple[BaselineGroup, ...]
    lines: tuple[str, ...]
    typed_keys: tuple[str, ...]
    config_dir: Path | None = None
    verify: bool = False
    notes: tuple[str, ...] = ()  # The flags and variables that will not reach an engine.

    @property
    def cells(self) -> list[Cell]:
        """Lists every engine's configuration, the baselines and noise floors first."""
        return _reference_cells(self.groups) + [entry.cell for entry in self.entries]

    @property
    def command(self) -> str:
        folder = [f"--config-dir={self.config_dir}"] if self.config_dir else []
        return shlex.join(["kvharness", "verify" if self.verify else "sweep", *self.lines, *folder])


def _reference_cells(groups: Sequence[BaselineGroup]) -> list[Cell]:
    cells = []
    for group in groups:
        cells += [group.baseline.cell, group.floor]
    return cells


def trigger_overrides(name: str, platform: str) -> list[str]:
    """Returns the overrides of one cell in which this fault's trigger can occur."""
    kind = FAULTS[name]
    return [*ONE_CELL, *(kind.gpu if platform == "gpu" else kind.cpu)]


def _parse_axes(values: Any, where: str) -> dict[str, Override]:
    if not isinstance(values, Mapping):
        raise UsageError(f"{where}: expected keys of a cell with their values, such as block_size: 16,48")
    axes = [parse_axis(key, value, where) for key, value in dotted(values) if value not in (None, "")]
    return {axis.key_or_group: axis for axis in axes}


class _Expansion:
    """Lays each combination of the axes over the composed config."""

    def __init__(self, given: CommandLine, composed: Composed, config_dir: Path | None) -> None:
        self.given = given
        self.composed = composed
        self.config = composed.config
        self.config_dir = config_dir
        self.notes: list[str] = []
        sections = (*CELL_KEYS, "baseline", "floor")
        self.shared_values = dict(dotted({key: value for key, value in asdict(self.config).items() if key in sections}))
        self.shared_lines = [str(each.input_line) for each in given.overrides.values() if not each.is_sweep_override()]
        # A cell's own overrides leave out the other parts and the canary.
        if self.config.parts:
            self.shared_lines.append("parts=[]")
        if self.config.canary != NONE:
            self.shared_lines.append("canary=none")
        if config_dir:
            self.shared_lines.append(f"--config-dir={config_dir}")

    def _axis(self, override: Override) -> Axis:
        axis: Axis = {}
        for line, value in axis_values(override).items():
            values = {}
            for key, inner in dotted({override.key_or_group: self.composed.resolved(value)}):
                if is_section(key):
                    raise UsageError(f"{line}: expected a mapping, such as {key}={{NAME: value}}")
                values[spelled(key)] = checked(spelled(key), inner)
            axis[line] = values
        return axis

    def _args_axis(self, key: str, overrides: Sequence[Override]) -> Axis:
        """Applies the overrides of `engine.args` in turn: `+` adds to the flags so far, and any other replaces them."""
        choices = [words_of(self.shared_values.get(key))]
        for override in overrides:
            given = [words_of(self.composed.resolved(value)) for value in axis_values(override).values()]
            if override.is_add():
                _check_size(len(choices) * len(given))
                given = [first + added for first, added in product(choices, given)]
            elif dropped := dropped_flags(choices, given):
                self.notes.append(f"{key}= drops the flags set before it: {', '.join(dropped)}. +{key}= adds to them.")
            choices = given
        return {f"{key}=[{','.join(map(literal_text, words))}]": {key: list(words)} for words in choices}

    def _axes(self, part: object) -> list[Axis]:
        """Lets a part's axes replace the preset's, and the command line's replace both."""
        overrides = _parse_axes(self.composed.preset_axes, AXES) | _parse_axes(part, "parts")
        order = [key for key in overrides if key not in self.given.keys] + self.given.keys
        overrides |= self.given.overrides
        axes = []
        for key in dict.fromkeys(order):
            override = overrides.get(key)
            if override and key in self.given.overrides and not override.is_sweep_override():
                override = None  # Hydra has applied it.
            applied = ([override] if override else []) + self.given.args_overrides.get(key, [])
            if applied and without_overlay(key) == ARGS:
                axes.append(self._args_axis(key, applied))
            elif override:
                axes.append(self._axis(override))
        return axes

    def _parts(self) -> list[Any]:
        chooses_cells = any(
            key == "experiment" or (is_cell_key(key) and not key.startswith(KEEP_VERIFY_PARTS))
            for key in self.given.keys
        )
        if self.config.dataset.lower() == TRACER and not chooses_cells:
            return self.config.parts or self.config.verify_parts or [{}]
        return self.config.parts or [{}]

    def _entry(self, chosen: Sequence[tuple[str, Values]], canary: bool = False) -> tuple[Entry, Values]:
        values = dict(self.shared_values)
        lines = {line.lstrip("+").partition("=")[0]: line for line in self.shared_lines}
        for line, values_of_line in chosen:
            values |= values_of_line
            lines[line.lstrip("+").partition("=")[0]] = line
        cell = make_cell(values, self.config, self.config_dir)
        overrides = tuple(line for line in lines.values() if not why_unused(line, self.config, cell))
        if not cell.is_evaluated:
            return Entry("", cell, NO_QUESTIONS, overrides, canary=canary), values
        traced = self.config.tracer.enabled
        return Entry("", cell, cell.dataset, overrides, "baseline", canary=canary, traced=traced), values

    def entries(self) -> Iterator[tuple[Entry, Values]]:
        """Yields each entry with the values of its keys. The canary is the first cell with a fault and its trigger."""
        parts = [self._axes(part) for part in self._parts()]
        _check_size(sum(math.prod(map(len, axes)) for axes in parts))
        combinations: list[Sequence[tuple[str, Values]]] = []
        for axes in parts:
            combinations += product(*(axis.items() for axis in axes))
        first, *others = combinations
        yield self._entry(first)
        if (fault := str(self.config.canary)) != NONE:
            lines = trigger_overrides(fault, self.config.device_kind)
            lines += ["allocator=integrated", "layout=auto", f"fault={fault}"]
            triggered = list(first)
            for line in lines:
                triggered += self._axis(parse_override(line)).items()
            yield self._entry(triggered, canary=True)
        yield from map(self._entry, others)


def _check_size(cells: int) -> None:
    if not 0 < cells <= MAX_CELLS:
        raise UsageError(f"the grid has {cells} cells; the limits are 1 and {MAX_CELLS}")


def _groups(entries: Sequence[tuple[Entry, Values]], expansion: _Expansion) -> Iterator[BaselineGroup]:
    alike: dict[object, list[tuple[Entry, Values]]] = {}
    for entry, values in entries:
        if entry.checks.evaluation:
            alike.setdefault(SHARED_WITH_BASELINE(entry.cell), []).append((entry, values))
    for members in alike.values():
        first, values = members[0]
        baseline, floor = baseline_and_floor(values, first.cell.dataset, expansion.config, expansion.config_dir)
        baseline_entry = replace(first, cell=baseline, baseline_id=None, canary=False)
        yield BaselineGroup(baseline_entry, floor, tuple(entry for entry, _ in members))


@config_errors()
def expand(
    lines: Sequence[str], config_dir: Path | None = None, verify: bool = False, implied: Sequence[str] = ()
) -> Grid:
    """Returns the grid that the user's overrides describe, or refuses them.

    `config_dir` is the user's folder of presets. With `verify`, each cell gets only the tracer.
    `implied` are a command's own overrides: the user's win over them, and they need not have an effect.
    """
    typed = read_command_line(lines)
    all_lines = [*implied, *lines]
    if verify:
        if "dataset" in typed.keys and str(typed.overrides["dataset"].value()).lower() != TRACER:
            raise UsageError("dataset would have no effect: verify asks no questions; `kvharness sweep` does")
        all_lines = [*VERIFY_DEFAULTS, *all_lines, f"dataset={TRACER}"]
    config_dir = config_dir and config_dir.expanduser().absolute()
    given = read_command_line(all_lines)
    expansion = _Expansion(given, compose(given, config_dir), config_dir)
    config = expansion.config

    distinct: dict[str, tuple[Entry, Values]] = {}
    for entry, values in expansion.entries():
        if entry.canary or repr(entry.cell) not in distinct:  # The canary takes the place of an equal cell.
            distinct[repr(entry.cell)] = (entry, values)
    entries = tuple(entry for entry, _ in distinct.values())
    cells = [entry.cell for entry in entries]
    typed_lines = [str(override.input_line) for override in typed.overrides.values()]
    refuse_unused([*typed_lines, *typed.args_overrides], config, cells)
    groups = tuple(_groups(list(distinct.values()), expansion))

    notes = expansion.notes + overruled_notes(cells, typed.keys)
    notes += overruled_notes(_reference_cells(groups), ())
    useful = [line for line in implied if has_effect(line, config, cells)]
    return Grid(
        config, entries, groups, (*useful, *lines), tuple(typed.keys), config_dir, verify, tuple(dict.fromkeys(notes))
    )
