"""A sweep's axes, expanded into one config per point of the grid."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from itertools import chain, product
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from harness.config.compose import CommandLine, Composed, compose, config_errors, read_command_line
from harness.config.keys import ARGS, CELL_KEYS
from harness.config.override_line import MAX_CELLS, args_line, axis_lines, literal, parse_axis, value_of
from harness.config.presets import AXES
from harness.config.quoting import escaped
from harness.config.replaced import combined_args
from harness.config.schema import CellConfig, SweepConfig
from harness.config.validate import check_sweep, make_cell
from harness.core.cell import NONE
from harness.core.faults import FAULTS
from harness.util.errors import UsageError
from harness.util.installation import CONF

__all__ = ["CONF", "Grid", "GridPoint", "expand", "literal", "trigger_overrides"]

FEW_CELLS = 50
ONE_CELL = ("backend=auto", "block_size=auto", "padding=none")

Axes = dict[str, list[str]]  # For each key, one override per value.


@dataclass(frozen=True)
class GridPoint:
    """One point of the grid, and the overrides that give just this point."""

    config: DictConfig
    overrides: tuple[str, ...]
    canary: bool = False


@dataclass(frozen=True)
class Grid:
    config: SweepConfig
    points: tuple[GridPoint, ...]
    folders: tuple[Path, ...]
    notes: tuple[str, ...] = ()  # The flags that an override has dropped.


def trigger_overrides(name: str, platform: str) -> list[str]:
    """One cell in which this fault's trigger can occur."""
    kind = FAULTS[name]
    return [*ONE_CELL, *(kind.gpu if platform == "gpu" else kind.cpu)]


def _parse_axes(values: Any, where: str) -> dict[str, Override]:
    if not isinstance(values, Mapping):
        raise UsageError(f"{where}: expected keys of a cell with their values, such as block_size: 16,48")
    if OmegaConf.is_dict(values):
        values = OmegaConf.to_container(values, resolve=True)
    axes = [parse_axis(key, value, where) for key, value in values.items() if value not in (None, "")]
    return {axis.key_or_group: axis for axis in axes}


def _part_axes(part: object, composed: Composed, typed: CommandLine) -> Axes:
    """A part's axes replace the preset's, and the command line's replace both. Adds to `composed.notes`."""
    overrides = _parse_axes(composed.preset_axes, AXES) | _parse_axes(part, "parts") | typed.overrides
    axes = {}
    for key, override in overrides.items():
        if override.is_sweep_override() or key not in typed.overrides:
            axes[key] = axis_lines(override)
    args_axis = [overrides[ARGS]] if ARGS in axes else []
    args, dropped = combined_args(composed.preset_args, args_axis + typed.args_overrides.get(ARGS, []))
    composed.notes.extend(dropped)
    if args_axis or len(args) > 1:
        axes[ARGS] = [args_line(ARGS, value) for value in args]
    order = [*(key for key in overrides if key not in typed.keys), *typed.keys]
    return {key: axes[key] for key in order if key in axes}


def _origin(composed: Composed, config_dir: Path | None) -> GridPoint:
    """What all points have in common. Its overrides leave out the other parts and the canary."""
    config = composed.config
    lines = list(composed.shared_lines)
    if config.parts:
        lines.append("parts=[]")
    if config.canary != NONE:
        lines.append("canary=none")
    if config_dir:
        lines.append(f"--config-dir={config_dir}")
    cell_values = {key: value for key, value in asdict(config).items() if key in CELL_KEYS}
    return GridPoint(cast(DictConfig, OmegaConf.merge(CellConfig, escaped(cell_values))), tuple(lines))


def _point(start: GridPoint, lines: Iterable[str], values: Mapping[str, Any]) -> GridPoint:
    """`start` with these overrides. `values` holds what each line parses to."""
    config = deepcopy(start.config)
    overrides = {line.partition("=")[0]: line for line in start.overrides}
    for line in lines:
        key = line.partition("=")[0]
        OmegaConf.update(config, key.lstrip("+"), values[line], merge=isinstance(values[line], dict))
        overrides[key] = line
    return GridPoint(config, tuple(overrides.values()))


def _canary(first: GridPoint, name: str, platform: str) -> GridPoint:
    """The grid's first model and engine, with a fault and its trigger."""
    lines = [*trigger_overrides(name, platform), "allocator=integrated", "layout=auto", f"fault={name}"]
    values = {line: value_of(line) for line in lines}
    return replace(_point(first, lines, values), canary=True)


def _one_axis_at_a_time(axes: Axes) -> Iterable[Iterable[str]]:
    """The first point, with each of the first values of each axis in turn."""
    first = {key: lines[0] for key, lines in axes.items() if lines}
    for key, lines in axes.items():
        for line in lines[:FEW_CELLS]:
            yield (first | {key: line}).values()


def _points(composed: Composed, parts: Sequence[Axes], folders: Sequence[Path]) -> list[GridPoint]:
    config = composed.config
    size = sum(math.prod(map(len, axes.values())) for axes in parts)
    if not 0 < size <= MAX_CELLS:
        raise UsageError(f"the grid has {size} cells; the limits are 1 and {MAX_CELLS}")
    origin = _origin(composed, folders[0] if len(folders) > 1 else None)
    values = {line: value_of(line) for axes in parts for line in chain(*axes.values())}
    if size > FEW_CELLS:  # Building every point takes seconds, which a typo should not have to wait for.
        check_sweep(config)
        for axes in parts:
            for lines in _one_axis_at_a_time(axes):
                cell_config = OmegaConf.to_object(_point(origin, lines, values).config)
                make_cell(cast(CellConfig, cell_config), config.device_kind, folders)
    points = [_point(origin, lines, values) for axes in parts for lines in product(*axes.values())]
    if config.canary and config.canary != NONE:
        points.insert(1, _canary(points[0], config.canary, config.device_kind))
    return points


def expand(lines: Sequence[str], config_dir: Path | None = None) -> Grid:
    """The grid that these overrides describe. `config_dir` is a user's own folder of presets."""
    folders: tuple[Path, ...] = (CONF,)
    if config_dir:
        config_dir = config_dir.expanduser()
        if not config_dir.is_dir():
            raise UsageError(f"--config-dir {config_dir}: no such folder")
        folders = (config_dir.absolute(), CONF)
    typed = read_command_line(lines)
    with config_errors():
        composed = compose(typed, folders)
        config = composed.config
        parts = [_part_axes(part, composed, typed) for part in config.parts or [{}]]
        points = _points(composed, parts, folders)
    # These two are resolved already, and go through OmegaConf again with each baseline.
    config.baseline = escaped(config.baseline)
    config.floor = escaped(config.floor)
    return Grid(config, tuple(points), folders, tuple(dict.fromkeys(composed.notes)))
