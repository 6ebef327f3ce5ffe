"""Turns the search's setups into commands: it puts settings back, takes features away, and shrinks the pool."""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from harness.cases.case import on_each_server
from harness.core.serve_command import ServeCommand, Settings, flag_value, settings_of, with_settings
from harness.diagnose.search.experiments import Change, Feature, PoolSize, Setup
from harness.engine.build import gpus
from harness.engine.command import CPU_ENV
from harness.plugin.settings import BREAKABLE_GRAPHS, PADDING, PLATFORM

# These decide the function that the model computes.
DEFINES_THE_MODEL = (
    *("--dtype", "--quantization", "-q", "--load-format", "--hf-overrides", "--seed", "--model-impl"),
    *("--revision", "--code-revision", "--config-format", "--hf-config-path", "--trust-remote-code", "--download-dir"),
    *("--tokenizer", "--tokenizer-mode", "--tokenizer-revision", "--disable-sliding-window"),
    *("--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
)
# These give an engine its place on this machine.
PLACES_THE_ENGINE = ("--gpu-memory-utilization", "CUDA_VISIBLE_DEVICES", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE")
# The real weights may not fit without these. A tracer fits anyway, and its oracle follows the cache's dtype.
FOR_REAL_WEIGHTS = (
    *("--kv-cache-dtype", "--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"),
    *("--data-parallel-size", "--enable-expert-parallel", "--distributed-executor-backend"),
    *("--decode-context-parallel-size", "--prefill-context-parallel-size"),
    *("--cpu-offload-gb", "--cpu-offload-params", "--offload-backend", "--offload-params"),
    *("--offload-group-size", "--offload-num-in-group", "--offload-prefetch-step"),
    *("--language-model-only", "--limit-mm-per-prompt"),
)
# A reference keeps these and no others.
ESSENTIAL = (*DEFINES_THE_MODEL, *PLACES_THE_ENGINE, *FOR_REAL_WEIGHTS)

EAGER = "--enforce-eager"
TRANSFER = "--kv-transfer-config"
OVERRIDES = "--hf-overrides"
DCP = "--decode-context-parallel-size"
GRAPHS = ("--compilation-config", "--max-cudagraph-capture-size", "--cudagraph-capture-sizes", BREAKABLE_GRAPHS)
WINDOW_KEYS = ("sliding_window", "layer_types", "use_sliding_window")
CPU_MAX_TOKENS = 2048

# For each feature, the settings that go and the flag that comes. A flag of a size gets the change's.
TAKING_AWAY: dict[Feature, tuple[tuple[str, ...], str | None]] = {
    Feature.PADDING: ((PADDING,), None),
    Feature.SPLIT: ((), "--block-size"),
    Feature.CHUNKS: (("--long-prefill-token-threshold",), "--max-num-batched-tokens"),
    Feature.PREFIX_CACHING: (("--enable-prefix-caching",), "--no-enable-prefix-caching"),
    Feature.WIDE_BATCHES: ((), "--max-num-seqs"),
    Feature.GRAPHS: ((*GRAPHS, "--no-enforce-eager"), EAGER),
    Feature.ASYNC_SCHEDULING: (("--async-scheduling",), "--no-async-scheduling"),
    Feature.TP: (("--tensor-parallel-size", DCP), None),
    Feature.PP: (("--pipeline-parallel-size",), None),
    Feature.DCP: ((DCP,), None),
    Feature.CONNECTOR: ((TRANSFER, "--kv-offloading-size", "--kv-offloading-backend"), None),
}


def _flag(name: str, *values: object) -> Settings:
    return {name: (name, *map(str, values))}


def _stem(key: str) -> str:
    """Returns the flag of a dotted key."""
    return key.partition(".")[0]


def is_on_cpu(command: ServeCommand) -> bool:
    return command.env.get(PLATFORM) == "cpu"


def on_this_machine(command: ServeCommand) -> ServeCommand:
    """Moves a command to the CPU platform if there is no GPU. Its graphs stay only if it asks to emulate them."""
    if gpus() and not is_on_cpu(command):
        return command
    settings = _flag("--max-model-len", CPU_MAX_TOKENS) | settings_of(replace(command, env=command.env | CPU_ENV))
    if command.env.get(BREAKABLE_GRAPHS) != "1":
        settings |= _flag(EAGER)
    return with_settings(command, settings)


def keeping(command: ServeCommand, keys: Iterable[str]) -> ServeCommand:
    """Returns one server with only these settings, their dotted forms, and what its platform needs."""
    kept = {*keys, *CPU_ENV}
    settings = {key: words for key, words in settings_of(command).items() if _stem(key) in kept}
    if is_on_cpu(command):
        settings |= _flag(EAGER)
    return replace(with_settings(command, settings), prefill=None)


def _take_overrides(settings: Settings) -> dict[str, Any]:
    """Removes them from the settings. vLLM does not merge `--hf-overrides.key value` into `--hf-overrides JSON`."""
    overrides: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        overrides.update(json.loads(flag_value(settings, OVERRIDES) or "{}"))
    settings.pop(OVERRIDES, None)
    for flag in [flag for flag in settings if _stem(flag) == OVERRIDES and flag.count(".") == 1]:
        value = flag_value(settings, flag) or ""
        key = settings.pop(flag)[0].partition("=")[0].partition(".")[2]
        overrides[key] = value
        with suppress(ValueError):
            overrides[key] = json.loads(value)
    return overrides


def _with_other_window(settings: Settings, change: Change) -> Settings:
    overrides = _take_overrides(settings)
    if change.without is Feature.WINDOW:
        overrides = {key: value for key, value in overrides.items() if key not in WINDOW_KEYS}
        settings |= _flag("--disable-sliding-window")
    else:
        overrides["sliding_window"] = change.size
    if overrides:
        settings |= _flag(OVERRIDES, json.dumps(overrides))
    return settings


def _without_feature(settings: Settings, change: Change) -> Settings:
    removed, added = TAKING_AWAY[change.without]
    settings = {key: words for key, words in settings.items() if _stem(key) not in removed}
    if added and change.size:
        return settings | _flag(added, change.size)
    if added:
        return settings | _flag(added)
    return settings


def _without_idle_prefill(command: ServeCommand) -> ServeCommand:
    """Drops the prefill server once no connector leads to it."""
    if any(_stem(key) == TRANSFER for key in settings_of(command)):
        return command
    return replace(command, prefill=None)


def changed(command: ServeCommand, change: Change | None) -> ServeCommand:
    if change is None:
        return command
    edit = _with_other_window if change.alters_the_model else _without_feature
    command = on_each_server(command, lambda each: with_settings(each, edit(settings_of(each), change)))
    return _without_idle_prefill(command)


def with_pool(command: ServeCommand, pool: PoolSize | None) -> ServeCommand:
    """Sets the pool of the server that answers."""
    if pool is None:
        return command
    flags = _flag("--max-model-len", pool.max_model_tokens) | _flag("--num-gpu-blocks-override", pool.blocks)
    return with_settings(command, settings_of(command) | flags)


def _setting_of(key: str) -> str:
    """Returns one name for the keys that only make sense together."""
    if _stem(key) in (*GRAPHS, EAGER):
        return EAGER
    if _stem(key) == TRANSFER:
        return TRANSFER
    return key.replace("--no-", "--", 1)


def _describe(command: ServeCommand, key: str) -> str:
    words = settings_of(command).get(key)
    if words is None:
        return f"no {key}"
    if key.startswith("-"):
        return shlex.join(words)
    return f"{key}={shlex.quote(words[0])}"


@dataclass(frozen=True)
class Commands:
    """Holds a suspect command, and the one that its settings move toward. Both run on the suspect's build."""

    suspect: ServeCommand
    base: ServeCommand

    @property
    def settings(self) -> list[list[str]]:
        """Lists what differs on any of the suspect's servers, each with its flags and variables."""
        theirs = settings_of(self.base)
        found: dict[str, list[str]] = {}
        for server in filter(None, (self.suspect, self.suspect.prefill)):
            ours = settings_of(server)
            for key in ours | theirs:
                if ours.get(key) != theirs.get(key) and key not in found.setdefault(_setting_of(key), []):
                    found[_setting_of(key)].append(key)
        return list(found.values())

    @property
    def whole_setup(self) -> Setup:
        return Setup(tuple(range(len(self.settings))))

    def _kept_keys(self, setup: Setup) -> list[str]:
        settings = self.settings
        return [key for index in setup.kept for key in settings[index]]

    def blended(self, setup: Setup) -> ServeCommand:
        """Returns the suspect with the settings that are kept, and all others as in the base."""
        kept = self._kept_keys(setup)

        def blend(server: ServeCommand) -> ServeCommand:
            of_base = {key: words for key, words in settings_of(self.base).items() if key not in kept}
            own = {key: words for key, words in settings_of(server).items() if key in kept}
            return with_settings(server, of_base | own)

        return _without_idle_prefill(on_each_server(self.suspect, blend))

    def described(self, setup: Setup) -> list[str]:
        prefill = self.blended(setup).prefill
        phrases = []
        for key in self._kept_keys(setup):
            phrase = _describe(self.suspect, key)
            if prefill and _describe(prefill, key) != phrase:
                phrase += f" (prefill server: {_describe(prefill, key)})"
            phrases.append(phrase)
        return phrases
