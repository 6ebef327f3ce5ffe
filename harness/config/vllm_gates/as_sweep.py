"""Turns a config file into the keys of a sweep, and into the thresholds that `gate=` names."""

from collections.abc import Collection
from operator import attrgetter
from pathlib import Path
from typing import Any

from harness.config.keys import KEY_OF
from harness.config.schema import SweepConfig
from harness.config.vllm_gates.files import read_gate_file
from harness.config.vllm_gates.formats import GateFile
from harness.core.cell import AUTO, FLAG_PREFIX, NONE
from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.store.records import Gate
from harness.util.errors import warn

COUNTS = ("tp", "pp", "engine.max_model_len", "engine.chunk_tokens")
# A baseline leaves these to vLLM unless it is told otherwise, and some models start only with the file's values.
CACHE_KEYS = ("backend", "block_size", "kv_cache_dtype")
VLLM_DEFAULTS = {
    "dtype": AUTO,
    "backend": AUTO,
    "block_size": AUTO,
    "padding": NONE,
    "engine.max_model_len": None,
    "engine.chunk_tokens": None,
}


def _server_keys(path: Path, gate_file: GateFile, user_keys: Collection[str]) -> dict[str, Any]:
    """Turns each flag that has a key of ours into that key, so that an override can sweep it."""
    settings = settings_of(ServeCommand(gate_file.model_name, tuple(gate_file.server_words())))
    keys: dict[str, Any] = dict(VLLM_DEFAULTS)
    args: list[str] = []
    for flag, words in settings.items():
        name = flag.removeprefix("--no-").removeprefix("--")
        option = name.partition(".")[0]
        key = KEY_OF.get(f"--{option}", "")
        value = flag_value(settings, flag) or ""
        if flag.startswith("--trust-rem"):  # vLLM takes abbreviations.
            warn(f"{path.name}: its {flag} counts only if you add it with +engine.args")
        elif key in (*CACHE_KEYS, "dtype") or (key in COUNTS and value.isdecimal()):  # vLLM also reads `32K`.
            keys[key] = int(value) if value.isdecimal() else value
            if key in CACHE_KEYS:
                keys[f"baseline.{key}"] = keys[key]
        elif not {key, FLAG_PREFIX + name, FLAG_PREFIX + option} & set(user_keys):
            args += words
    return keys | {"engine.args": args}


def sweep_keys(path: Path, user_keys: Collection[str] = ()) -> dict[str, Any]:
    """Describes the file's own server, asked all of its questions. `user_keys` are those that overrides will set."""
    gate_file = read_gate_file(path)
    return {
        "gate": path.absolute(),
        "model": gate_file.model_name,
        "early_stop": False,
        **gate_file.protocol(),
        **gate_file.engine_keys(),
        **_server_keys(path, gate_file, user_keys),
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
