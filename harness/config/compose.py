"""Overrides and presets, composed by Hydra into the sweep's one config."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.extensions import yaml_files
from harness.config.keys import ARGS, GROUPS, REQUEST_SECTIONS, checked, without_overlay
from harness.config.override_line import args_line, single_overrides
from harness.config.replaced import combined_args
from harness.config.schema import SweepConfig
from harness.config.user_folder import searched_first
from harness.core.cell import NONE
from harness.engine.build import gpus
from harness.util.credentials import blank, refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.installation import CONF, install_command

MAX_EXPANSION = 1000
# Hydra needs `++` to add a key under these.
OPEN_KEYS = ("baseline", "floor", "prefill", "engine.env", "flags", "hydra.launcher.ray.", *REQUEST_SECTIONS)
_SUBMITIT = ("slurm", "hydra_submitit_launcher")
LAUNCHER_PLUGINS = {  # Each launcher's extra, and the module that the extra installs.
    "ray": ("ray", "hydra_ray_launcher"),
    **dict.fromkeys(("slurm", "local", "submitit_slurm", "submitit_local"), _SUBMITIT),
}

ConfigStore.instance().store(name="schema", node=SweepConfig)
OmegaConf.register_new_resolver("detected_platform", lambda: "gpu" if gpus() else "cpu", replace=True)


@dataclass(frozen=True)
class CommandLine:
    overrides: dict[str, Override]  # The last one of each key.
    args_overrides: dict[str, list[Override]]  # Of `engine.args` all are kept, since `+` adds to earlier ones.
    keys: list[str] = field(default_factory=list)  # In the order in which they were typed.


@dataclass(frozen=True)
class Composed:
    config: SweepConfig
    preset_axes: object  # `hydra.sweeper.params`
    preset_args: Any  # `engine.args` before any override.
    shared_lines: list[str]  # The overrides that hold for every cell.
    notes: list[str]


@contextmanager
def config_errors() -> Iterator[None]:
    """Turns what Hydra and OmegaConf raise into a short UsageError."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key = getattr(cause, "full_key", None)
        text = str(cause).split("\n    full_key")[0].split("\n\n")[0]
        raise UsageError(blank(f"{key}: {text}" if key else text)) from error
    except RecursionError as error:
        raise UsageError("a preset includes itself through `defaults`, or a value refers to itself") from error


def read_command_line(lines: Sequence[str]) -> CommandLine:
    typed = CommandLine({}, {})
    for line in lines:
        for override in single_overrides(line):
            key = override.key_or_group
            typed.keys.append(key)
            if without_overlay(key) == ARGS and not override.is_delete():
                typed.args_overrides.setdefault(key, []).append(override)
            else:
                typed.args_overrides.pop(key, None)
                typed.overrides[key] = override
    return typed


def _check_launcher(name: str) -> None:
    if name in LAUNCHER_PLUGINS:
        extra, module = LAUNCHER_PLUGINS[name]
        if not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{module}")):
            raise UsageError(f"this launcher needs the `{extra}` extra: {install_command(extra)}")


def _hydra_line(override: Override, folders: Sequence[Path]) -> str:
    """Here a key needs no `+`, and a group's option may have any letter case and its file's suffix."""
    key = override.key_or_group
    line = str(override.input_line).lstrip("+")
    if key in ("launcher", "hydra/launcher"):
        _check_launcher(str(override.value()).lower())
    if override.is_delete():
        return line
    if key in GROUPS and not isinstance(override.value(), dict | list):
        name = re.sub(r"\.ya?ml$", "", str(override.value()), flags=re.IGNORECASE)
        option = choose(key, name, sorted(yaml_files(key, folders)))
        return f"{key}={option!r}"
    return f"++{line}" if key.startswith(OPEN_KEYS) else line


def _expansion(value: Any) -> int:
    """An upper bound on the interpolations that resolving one value takes: nested references multiply."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return math.prod(map(_expansion, value))
    references = re.findall(r"\$\{(?!oc\.env:)", str(value))
    return max(len(references), 1)


def _unresolved(config: DictConfig, key: str) -> Any:
    value: Any = OmegaConf.to_container(config)
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def compose(typed: CommandLine, folders: Sequence[Path]) -> Composed:
    """`folders` are the user's, if there is one, and the shipped one."""
    fixed = [override for override in typed.overrides.values() if not override.is_sweep_override()]
    hydra_lines = [_hydra_line(override, folders) for override in fixed]
    user_folder = folders[0] if len(folders) > 1 else None
    with searched_first(user_folder), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        whole = hydra.compose("config", hydra_lines, return_hydra_config=True)
    values = OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])

    shared_lines = [str(override.input_line) for override in fixed]
    preset_args = _unresolved(values, ARGS)
    notes = []
    for key, overrides in typed.args_overrides.items():
        args, dropped = combined_args(_unresolved(values, key), overrides)
        notes += dropped
        if len(args) == 1:  # Several are an axis.
            OmegaConf.update(values, key, args[0], merge=False, force_add=True)
            shared_lines.append(args_line(key, args[0]))

    if _expansion(OmegaConf.to_container(values)) > MAX_EXPANSION:
        raise UsageError(f"the config's interpolations could multiply past the limit of {MAX_EXPANSION}")
    config = cast(SweepConfig, OmegaConf.to_object(OmegaConf.merge(SweepConfig, values)))
    refuse_secrets(asdict(config))
    config.canary = checked("canary", config.canary or NONE)
    config.device_kind = checked("device_kind", config.device_kind)
    if not whole.hydra.launcher._target_.endswith(".BasicLauncher"):
        config.cluster = cast(dict[str, Any], OmegaConf.to_container(whole.hydra.launcher))
    return Composed(config, whole.hydra.sweeper.params or {}, preset_args, shared_lines, notes)
