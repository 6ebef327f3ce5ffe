"""The flags of `vllm serve` that switch a cell's features."""

import json
from contextlib import suppress
from typing import Any

from harness.core.cell import AUTO, NIXL, OFF, ON, Cell, Speculation

SWITCHES = {"prefix_caching": "enable-prefix-caching", "async_scheduling": "async-scheduling", "lora": "enable-lora"}
NGRAM_LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}  # vLLM's default of 5 seldom matches in short answers.
ADAPTERS_IN_A_BATCH = 2
LARGEST_EMULATED_GRAPH_TOKENS = 8  # Few graphs are quick to capture, and a wider batch falls back to eager.
OFFLOADED_BYTES = {"cpu": 2**28, "gpu": 2**32}


def _speculative_config(asked: Speculation) -> dict[str, Any]:
    config: dict[str, Any] = {"method": asked.method, "num_speculative_tokens": asked.tokens}
    if asked.model:
        config["model"] = asked.model
    if asked.method.startswith("ngram"):
        config |= NGRAM_LOOKUP
    return config


def _transfer_config(cell: Cell, kv_role: str) -> dict[str, Any]:
    module, _, name = cell.kv_connector.rpartition(".")
    config: dict[str, Any] = {"kv_connector": name, "kv_role": "kv_both"}
    if module:
        config["kv_connector_module_path"] = module
    if name == "OffloadingConnector":
        config["kv_connector_extra_config"] = {"cpu_bytes_to_use": OFFLOADED_BYTES[cell.platform]}
    if cell.prefill_side:
        config["kv_load_failure_policy"] = "recompute"
    if cell.kv_connector == NIXL:
        config["kv_role"] = kv_role
    return config


def _of_features(cell: Cell, kv_role: str) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for key, flag in SWITCHES.items():
        if getattr(cell, key) != AUTO:
            flags[flag] = getattr(cell, key) == ON
    if cell.lora == ON:
        flags["max-loras"] = ADAPTERS_IN_A_BATCH
    if cell.cascade_attention != AUTO:
        flags["disable-cascade-attn"] = cell.cascade_attention == OFF
    if cell.chunk_size != AUTO:
        flags["enable-chunked-prefill"] = cell.chunk_size != OFF
    if cell.cuda_graphs not in (AUTO, ON, OFF):
        flags["compilation-config"] = {"cudagraph_mode": cell.cuda_graphs.upper()}
    if cell.platform == "cpu" and cell.cuda_graphs not in (AUTO, OFF):
        flags["max-cudagraph-capture-size"] = LARGEST_EMULATED_GRAPH_TOKENS
    if cell.platform == "cpu" and cell.async_scheduling == AUTO:
        flags["async-scheduling"] = False
    if cell.speculation not in (AUTO, OFF) and (asked := Speculation.parse(cell.speculation)):
        flags["speculative-config"] = _speculative_config(asked)
    if cell.kv_connector not in (AUTO, OFF):
        flags["kv-transfer-config"] = _transfer_config(cell, kv_role)
    return flags


def typed(text: str) -> Any:
    """The value of one of `Cell.flags`: a switch, a number, a list, an object or text."""
    if text in (ON, OFF):
        return text == ON
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, dict):
        return [f"--{flag}", json.dumps(value)]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", str(value)]


def feature_args(cell: Cell, kv_role: str) -> list[str]:
    """A dotted name in `cell.flags` goes into its flag's JSON, beside what a feature's key has put there."""
    flags = _of_features(cell, kv_role)
    for name, text in cell.flags:
        *path, last = name.split(".")
        holder = flags
        for key in path:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        value = typed(text)
        holder[last] = value if path or isinstance(value, bool | list) else text
    return [word for flag, value in flags.items() for word in _words(flag, value)]
