"""A config file as the keys of a sweep, and the thresholds that a sweep with `gate=` is held against."""

from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from typing import Any

from harness.config.schema import SweepConfig
from harness.config.vllm_gates.files import read_gate_file
from harness.config.vllm_gates.formats import GateFile
from harness.core.cell import AUTO, FLAG_PREFIX, NONE
from harness.core.gate import Gate
from harness.core.serve_command import ServeCommand, Settings, flag_value, settings_of

COUNTS = {
    "--tensor-parallel-size": "tp",
    "--max-model-len": "engine.max_model_len",
    "--max-num-batched-tokens": "engine.chunk_tokens",
}
# A baseline leaves these to vLLM unless it is told otherwise, and some models start only with the file's values.
CACHE_KEYS = {"--attention-backend": "backend", "--block-size": "block_size", "--kv-cache-dtype": "kv_cache_dtype"}
# The flags that give way to a feature's key.
FEATURE_FLAGS = {
    "cuda_graphs": ("--enforce-eager",),
    "prefix_caching": ("--enable-prefix-caching", "--no-enable-prefix-caching"),
    "async_scheduling": ("--async-scheduling", "--no-async-scheduling"),
    "speculation": ("--speculative-config", "--spec-method", "--spec-tokens", "--spec-model"),
    "kv_connector": ("--kv-transfer-config",),
}
VLLM_DEFAULTS = {
    "dtype": AUTO,
    "backend": AUTO,
    "block_size": AUTO,
    "padding": NONE,
    "engine.max_model_len": None,
    "engine.chunk_tokens": None,
}


def _without_swept(settings: Settings, user_keys: Collection[str]) -> Settings:
    swept = {flag for key in user_keys for flag in FEATURE_FLAGS.get(key, ())}
    swept |= {"--" + key.removeprefix(FLAG_PREFIX) for key in user_keys if key.startswith(FLAG_PREFIX)}
    return {flag: words for flag, words in settings.items() if not {flag, flag.partition(".")[0]} & swept}


def _server_keys(gate_file: GateFile, user_keys: Collection[str]) -> dict[str, Any]:
    """A flag that has a key of ours becomes that key, so that an override can sweep it."""
    command = ServeCommand(gate_file.model_name, tuple(gate_file.server_words()))
    settings = _without_swept(settings_of(command), user_keys)
    keys: dict[str, Any] = dict(VLLM_DEFAULTS)
    for flag, key in (COUNTS | CACHE_KEYS | {"--dtype": "dtype"}).items():
        value = flag_value(settings, flag)
        if value is None or (flag in COUNTS and not value.isdecimal()):  # vLLM also reads `32K` and `-1`.
            continue
        del settings[flag]
        keys[key] = int(value) if value.isdecimal() else value
        if flag in CACHE_KEYS:
            keys[f"baseline.{key}"] = keys[key]
    return keys | {"engine.args": [word for words in settings.values() for word in words]}


def sweep_keys(path: Path, user_keys: Collection[str] = ()) -> dict[str, Any]:
    """One cell, the file's own server, asked all of its questions. `user_keys` are those that overrides will set."""
    gate_file = read_gate_file(path)
    return {
        "gate": path.absolute(),
        "model": gate_file.model_name,
        "early_stop": False,
        **gate_file.protocol(),
        **gate_file.engine_keys(),
        **_server_keys(gate_file, user_keys),
    }


def gate_of(config: SweepConfig) -> Gate | None:
    if not config.gate:
        return None
    path = Path(config.gate).expanduser()
    gate_file = read_gate_file(path)
    departures = [key for key, value in gate_file.protocol().items() if attrgetter(key)(config) != value]
    local_model = Path(gate_file.model_name).expanduser()
    model = str(local_model.resolve()) if local_model.is_dir() else gate_file.model_name
    return Gate(path.name, model, gate_file.minimums(), tuple(departures), gate_file.unchecked())
