"""Hydra's override grammar and config groups, expanded into one config per point of the grid."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.extensions import yaml_files
from harness.config.keys import (
    ALL_KEYS,
    ARGS,
    CELL_KEYS,
    CELL_OVERLAYS,
    GROUPS,
    LAUNCHER_KEYS,
    checked,
    is_judged_alone,
)
from harness.config.override_line import (
    MAX_CELLS,
    QUOTING,
    args_line,
    axis_lines,
    escaped,
    literal,
    parse_axis,
    single_overrides,
    value_of,
)
from harness.config.presets import AXES, searched_first
from harness.config.replaced import combined_args
from harness.config.schema import CellConfig, SweepConfig
from harness.config.validate import check_sweep, make_cell
from harness.core.cell import NONE
from harness.core.faults import FAULTS
from harness.engine.build import gpus
from harness.util.credentials import blank, refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.installation import CONF, install_command

__all__ = ["ALL_KEYS", "CELL_KEYS", "CONF", "LAUNCHER_KEYS", "QUOTING", "Grid", "GridPoint", "expand", "literal"]

MAX_EXPANSION = 1000
FEW_CELLS = 50
ARGS_KEYS = (ARGS, *(overlay + ARGS for overlay in CELL_OVERLAYS))
LAUNCHER_PLUGINS = {"ray": ("ray", "hydra_ray_launcher")} | dict.fromkeys(
    ("slurm", "local", "submitit_slurm", "submitit_local"), ("slurm", "hydra_submitit_launcher")
)
ONE_CELL = ("backend=auto", "block_size=auto", "padding=none")

ConfigStore.instance().store(name="schema", node=SweepConfig)
OmegaConf.register_new_resolver("detected_platform", lambda: "gpu" if gpus() else "cpu", replace=True)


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


@contextmanager
def config_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key = getattr(cause, "full_key", None)
        text = str(cause).split("\n    full_key")[0].split("\n\n")[0]
        raise UsageError(blank(f"{key}: {text}" if key else text)) from error
    except RecursionError as error:
        raise UsageError("a preset includes itself through `defaults`, or a value refers to itself") from error


def _fixed_line(override: Override, folders: Sequence[Path]) -> str:
    key = override.key_or_group
    if override.is_delete():
        return str(override.input_line)
    if key in GROUPS and not isinstance(override.value(), dict | list):
        name = re.sub(r"\.ya?ml$", "", str(override.value()), flags=re.IGNORECASE)
        return f"{key}={choose(key, name, sorted(yaml_files(key, folders)))!r}"
    is_open = key.startswith((*CELL_OVERLAYS, "engine.env", "hydra.launcher.ray.")) or key in ("baseline", "floor")
    return f"{'++' if is_open else ''}{str(override.input_line).lstrip('+')}"


def _expansion(value: Any) -> int:
    """Values that each refer to several others multiply. This bounds how many references any one comes to."""
    if isinstance(value, dict | list):
        return math.prod(map(_expansion, value.values() if isinstance(value, dict) else value))
    return max(len(re.findall(r"\$\{(?!oc\.env:)", str(value))), 1)


def _missing_launcher(given: Mapping[str, Override]) -> str | None:
    names = [str(given[key].value()).lower() for key in ("launcher", "hydra/launcher") if key in given]
    needed = [LAUNCHER_PLUGINS[name] for name in names if name in LAUNCHER_PLUGINS]
    absent = not find_spec("hydra_plugins")
    return next((extra for extra, plugin in needed if absent or not find_spec(f"hydra_plugins.{plugin}")), None)


def _axes(values: object, where: str) -> dict[str, Override]:
    if not isinstance(values, Mapping):
        raise UsageError(f"{where}: expected keys of a cell with their values, such as block_size: 16,48")
    plain = cast(dict[str, Any], OmegaConf.to_container(values, resolve=True)) if OmegaConf.is_dict(values) else values
    axes = [parse_axis(key, value, where) for key, value in plain.items() if value not in (None, "")]
    return {axis.key_or_group: axis for axis in axes}


def _point(start: GridPoint, choices: Iterable[tuple[str, Any]]) -> GridPoint:
    config, lines = deepcopy(start.config), {line.partition("=")[0]: line for line in start.overrides}
    for line, value in choices:
        key = line.partition("=")[0]
        OmegaConf.update(config, key.lstrip("+"), value, merge=isinstance(value, dict))
        lines[key] = line
    return GridPoint(config, tuple(lines.values()))


def trigger_overrides(name: str, platform: str) -> list[str]:
    """One cell in which this fault's trigger can occur."""
    kind = FAULTS[name]
    return [*ONE_CELL, *(kind.gpu if platform == "gpu" else kind.cpu)]


def _canary(first: GridPoint, name: str, platform: str) -> GridPoint:
    """The grid's first model and engine, with a fault and its trigger."""
    lines = [*trigger_overrides(name, platform), "allocator=integrated", "layout=auto", f"fault={name}"]
    return replace(_point(first, ((line, value_of(line)) for line in lines)), canary=True)


def _telling(axes: Mapping[str, list[str]]) -> Iterator[Iterable[str]]:
    """A few of the grid's own points, which between them hold every value that takes a whole cell to judge."""
    first = {key: lines[0] for key, lines in axes.items()}
    yield first.values()
    for key, lines in axes.items():
        yield from ((first | {key: line}).values() for line in lines[1:] if not is_judged_alone(key))


def _read_overrides(lines: Sequence[str]) -> tuple[dict[str, Override], dict[str, list[Override]]]:
    """The last override of each key; and apart from those, every override of a key that holds flags."""
    given: dict[str, Override] = {}
    given_args: dict[str, list[Override]] = {}
    for line in lines:
        for override in single_overrides(line):
            key = override.key_or_group
            if key in ARGS_KEYS and not override.is_delete():
                given_args.setdefault(key, []).append(override)
            else:
                given_args.pop(key, None)
                given[key] = override
    return given, given_args


def _unresolved(config: DictConfig, key: str) -> Any:
    value: Any = OmegaConf.to_container(config)
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def expand(lines: Sequence[str], config_dir: Path | None = None) -> Grid:
    """The preset's axes (`hydra.sweeper.params`) stay, except those that a part or the command line sets."""
    config_dir = config_dir and config_dir.expanduser()
    if config_dir and not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir}: no such folder")
    folders = (config_dir.absolute(), CONF) if config_dir else (CONF,)
    given, given_args = _read_overrides(lines)
    fixed = [_fixed_line(override, folders) for override in given.values() if not override.is_sweep_override()]
    if missing := _missing_launcher(given):
        raise UsageError(f"this launcher needs the `{missing}` extra: {install_command(missing)}")
    with (
        config_errors(),
        searched_first(folders[0] if config_dir else None),
        initialize_config_dir(str(CONF), version_base="1.3"),
    ):
        composed = compose("config", fixed, return_hydra_config=True)
        values = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        shared = [str(override.input_line) for override in given.values() if not override.is_sweep_override()]
        preset_args = _unresolved(values, ARGS)
        notes = []
        for key, overrides in given_args.items():
            args, dropped = combined_args(_unresolved(values, key), overrides)
            notes += dropped
            if len(args) == 1:
                OmegaConf.update(values, key, args[0], merge=False, force_add=True)
                shared.append(args_line(key, args[0]))
        if _expansion(OmegaConf.to_container(values)) > MAX_EXPANSION:
            raise UsageError(f"the config's interpolations could multiply past the limit of {MAX_EXPANSION}")
        config = cast(SweepConfig, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(SweepConfig), values)))
        refuse_secrets(asdict(config))
        config.canary = checked("canary", config.canary or NONE)
        config.device_kind = checked("device_kind", config.device_kind)
        if not composed.hydra.launcher._target_.endswith(".BasicLauncher"):
            config.cluster = cast(dict[str, Any], OmegaConf.to_container(composed.hydra.launcher))
        preset = _axes(composed.hydra.sweeper.params or {}, AXES)
        parts = []
        for part in config.parts or [{}]:
            axes = preset | _axes(part, "parts") | given
            parts.append({key: axis_lines(a) for key, a in axes.items() if a.is_sweep_override() or key not in given})
            axis = [axes[ARGS]] if ARGS in parts[-1] else []
            args, dropped = combined_args(preset_args, axis + given_args.get(ARGS, []))
            notes += dropped
            if axis or len(args) > 1:
                parts[-1][ARGS] = [args_line(ARGS, value) for value in args]
        if not 0 < (size := sum(math.prod(map(len, choices.values())) for choices in parts)) <= MAX_CELLS:
            raise UsageError(f"the grid has {size} cells; the limits are 1 and {MAX_CELLS}")
        shared += ["parts=[]"] * bool(config.parts) + ["canary=none"] * (config.canary != NONE)
        shared += [f"--config-dir={folders[0]}"] if config_dir else []
        # These are resolved, and go through OmegaConf again.
        config.baseline, config.floor = escaped(config.baseline), escaped(config.floor)
        cell_keys = escaped({key: value for key, value in asdict(config).items() if key in CELL_KEYS})
        start = GridPoint(cast(DictConfig, OmegaConf.merge(OmegaConf.structured(CellConfig), cell_keys)), tuple(shared))
        parsed = {line: (line, value_of(line)) for part in parts for axis in part.values() for line in axis}
        if size > FEW_CELLS:  # Building every point takes seconds, which a typo should not have to wait for.
            check_sweep(config)
            for combination in (each for part in parts if all(part.values()) for each in _telling(part)):
                cell = OmegaConf.to_object(_point(start, map(parsed.__getitem__, combination)).config)
                make_cell(cast(CellConfig, cell), config.device_kind, folders)
        combinations = (combination for part in parts for combination in product(*part.values()))
        points = [_point(start, map(parsed.__getitem__, combination)) for combination in combinations]
        if config.canary != NONE:
            points.insert(1, _canary(points[0], config.canary, config.device_kind))
    return Grid(config, tuple(points), folders, tuple(dict.fromkeys(notes)))
