"""Has Hydra compose the presets and overrides into the sweep's one config, and checks that config."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.extensions import config_folders, yaml_files
from harness.config.keys import ARGS, GROUPS, OPEN_SECTIONS, REQUEST_SECTIONS, checked, without_overlay
from harness.config.override_line import single_overrides
from harness.config.presets import SearchFirst
from harness.config.schema import SweepConfig
from harness.core.cell import NONE
from harness.engine.build import gpus
from harness.util.credentials import blank, refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.files import usable_path
from harness.util.installation import CONF, install_command

MAX_EXPANSION = 1000
MAX_NAME_BYTES = 255  # A folder's, on common file systems.
JOINERS = "\u200c\u200d"
PATH_KEYS = ("runs_dir", "reports_dir", "gsm8k_dir", "against", "anchor", "known_failures", "gate")
# Hydra needs `++` to add a key under these.
OPEN_KEYS = (*OPEN_SECTIONS, *REQUEST_SECTIONS, "hydra.launcher.ray.")
LAUNCHER_EXTRAS = {"ray": "ray", **dict.fromkeys(("slurm", "local", "submitit_slurm", "submitit_local"), "slurm")}
EXTRA_MODULES = {"ray": "hydra_plugins.hydra_ray_launcher", "slurm": "hydra_plugins.hydra_submitit_launcher"}

ConfigStore.instance().store(name="schema", node=SweepConfig)
OmegaConf.register_new_resolver("detected_platform", lambda: "gpu" if gpus() else "cpu", replace=True)
OmegaConf.register_new_resolver("shipped", lambda path: str(CONF / path), replace=True)


@dataclass(frozen=True)
class CommandLine:
    overrides: dict[str, Override]  # The last one of each key.
    args_overrides: dict[str, list[Override]]  # All of `engine.args` are kept, since `+` adds to earlier ones.
    keys: list[str]  # In the order in which they were typed.


@dataclass(frozen=True)
class Composed:
    config: SweepConfig
    preset_axes: object  # `hydra.sweeper.params`
    values: DictConfig  # What an interpolation can refer to.

    def resolved(self, value: Any) -> Any:
        """Resolves the interpolations in a value that Hydra has not seen, such as one of an axis."""
        if "${" not in str(value):
            return value
        _check_expansion(value)
        holder = DictConfig({"value": value}, parent=self.values)
        value = cast(dict[str, Any], OmegaConf.to_container(holder, resolve=True))["value"]
        refuse_secrets(value, "an interpolation")
        return value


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
    typed = CommandLine({}, {}, [])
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


def _hydra_line(override: Override, config_dir: Path | None) -> str:
    """Adds the `++` that a new key needs, and spells the option of a group as its file does."""
    key = override.key_or_group
    line = str(override.input_line).lstrip("+")
    if override.is_delete():
        return line
    extra = LAUNCHER_EXTRAS.get(str(override.value()).lower())
    is_launcher = key in ("launcher", "hydra/launcher")
    if is_launcher and extra and not (find_spec("hydra_plugins") and find_spec(EXTRA_MODULES[extra])):
        raise UsageError(f"this launcher needs the `{extra}` extra: {install_command(extra)}")
    if key in GROUPS and not isinstance(override.value(), dict | list):
        name = re.sub(r"\.ya?ml$", "", str(override.value()), flags=re.IGNORECASE)
        option = choose(key, name, sorted(yaml_files(key, config_folders(config_dir))))
        return f"{key}={option!r}"
    return f"++{line}" if key.startswith(OPEN_KEYS) else line


def _check_expansion(value: Any) -> int:
    """Bounds the interpolations that resolving a value takes, since nested references multiply."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        steps = math.prod(map(_check_expansion, value))
    else:
        steps = max(len(re.findall(r"\$\{(?!oc\.env:)", str(value))), 1)
    if steps > MAX_EXPANSION:
        raise UsageError(f"the config's interpolations could multiply past the limit of {MAX_EXPANSION}")
    return steps


def _check_name(name: str) -> None:
    """Takes a name in any script. Combining marks and joiners belong to their letter."""
    letters = "".join(char for char in name[1:] if unicodedata.category(char)[0] != "M" and char not in JOINERS)
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name[:1] + letters) or len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"name={name!r}: use up to 100 letters, digits, spaces and . _ + - ({MAX_NAME_BYTES} bytes)")


def _check_values(section: Any, prefix: str = "") -> None:
    """Checks each value by itself, and puts its valid spelling in its place."""
    for name, value in vars(section).items():
        if is_dataclass(value):
            _check_values(value, f"{prefix}{name}.")
        else:
            vars(section)[name] = checked(prefix + name, value)


def _check_config(config: SweepConfig) -> None:
    refuse_secrets(asdict(config))
    _check_name(config.name)
    _check_values(config)
    if config.compute_capability and not re.fullmatch(r"\d{1,2}\.\d", config.compute_capability):
        raise UsageError(f"compute_capability={config.compute_capability}: expected a GPU's, such as 9.0")
    if config.transformers_reference and config.window_layers != "all":
        raise UsageError("transformers_reference puts a forced window on every layer; use window_layers=all")
    if config.transformers_reference and config.accuracy.apply_chat_template:
        raise UsageError("transformers_reference applies no chat template; leave out one of the two")
    for key in PATH_KEYS:
        usable_path(key, getattr(config, key) or "")


@config_errors()
def compose(typed: CommandLine, config_dir: Path | None) -> Composed:
    """Composes everything but the axes and `engine.args`, which the grid lays over the result."""
    if config_dir and not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir}: no such folder")
    fixed = [override for override in typed.overrides.values() if not override.is_sweep_override()]
    hydra_lines = [_hydra_line(override, config_dir) for override in fixed]
    Plugins.instance().register(SearchFirst)
    SearchFirst.folder = config_dir
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            whole = hydra.compose("config", hydra_lines, return_hydra_config=True)
    finally:
        SearchFirst.folder = None

    values = OmegaConf.masked_copy(whole, [str(key) for key in whole if key != "hydra"])
    _check_expansion(OmegaConf.to_container(values))
    config = cast(SweepConfig, OmegaConf.to_object(OmegaConf.merge(SweepConfig, values)))
    config.canary = config.canary or NONE
    _check_config(config)
    if not whole.hydra.launcher._target_.endswith(".BasicLauncher"):
        config.cluster = cast(dict[str, Any], OmegaConf.to_container(whole.hydra.launcher))
    axes = whole.hydra.sweeper.params
    return Composed(config, OmegaConf.to_container(axes, resolve=True) if axes else {}, values)


def sweep_config(lines: Sequence[str], config_dir: Path | None = None) -> SweepConfig:
    """Returns the config of these overrides, without making their cells."""
    return compose(read_command_line(lines), config_dir and config_dir.expanduser().absolute()).config
