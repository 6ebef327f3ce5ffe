"""Turns a cell into the `vllm serve` commands that give its configuration."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from harness.core.cell import AUTO, NIXL, NONE, OFF, ON, Cell, Speculation
from harness.core.faults import FAULTS
from harness.core.serve_command import ServeCommand
from harness.plugin import settings

CPU_ENV = {settings.PLATFORM: "cpu"}
V2_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
FLASHINFER_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
FLASHINFER_CUBINS = "VLLM_HAS_FLASHINFER_CUBIN"
STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
# A vLLM that lacks one of these also lacks what it switches.
OPTIONAL_VARIABLES = (V2_RUNNER, FLASHINFER_SAMPLER, FLASHINFER_CUBINS, STATE_LAYOUT)

COMPILATION_FLAGS = ("--compilation-config", "--compilation_config", "-cc", "--enforce-eager", "--enforce_eager")
SWITCHES = {"prefix_caching": "enable-prefix-caching", "async_scheduling": "async-scheduling", "lora": "enable-lora"}
NGRAM_LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}  # vLLM's default of 5 seldom matches in short answers.
ADAPTERS_IN_A_BATCH = 2
LARGEST_EMULATED_GRAPH_TOKENS = 8  # Few graphs are quick to capture, and a wider batch falls back to eager.
OFFLOADED_BYTES = {"cpu": 2**28, "gpu": 2**32}
# After NIXL's own 30 s, a slow machine could read blocks that the prefill server has already reused.
LEASE_S = 120


def backend_name(cell: Cell) -> str:
    """Returns the backend as the engine knows it. A backend described in YAML is known by its class path."""
    for extension in cell.extensions:
        if extension.name == cell.backend and extension.class_path:
            return extension.class_path
    return cell.backend


def needs_plugin(cell: Cell) -> bool:
    """Says whether the engine runs code of ours other than the probe."""
    stock = cell.padding == NONE and cell.allocator != "integrated" and cell.block_policy == "stock"
    return cell.platform == "cpu" or cell.faulty or not stock


def speculation_of(cell: Cell) -> Speculation | None:
    if cell.speculation in (AUTO, OFF):
        return None
    return Speculation.parse(cell.speculation)


def typed(text: str) -> Any:
    """Reads the value of one of `Cell.flags` as a switch, a number, a list, an object or text."""
    if text in (ON, OFF):
        return text == ON
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def serve_command(cell: Cell) -> ServeCommand:
    """Returns the command of the server that answers. It holds that of the prefill server, if the cell has one."""
    prefill = cell.prefill_side
    if prefill is None:
        return _command(cell, {})
    for_decode: dict[str, Any] = {"kv_load_failure_policy": "recompute"}
    for_prefill: dict[str, Any] = {}
    if cell.kv_connector == NIXL:
        for_decode["kv_role"] = "kv_consumer"
        for_prefill["kv_role"] = "kv_producer"
    if prefill.layout != cell.layout:
        for_decode["enable_permute_local_kv"] = True
    return replace(_command(cell, for_decode), prefill=_command(prefill, for_prefill))


def _command(cell: Cell, transfer_options: dict[str, Any]) -> ServeCommand:
    args = _cache_args(cell) + _graph_args(cell)
    flags = _feature_flags(cell, transfer_options)
    _add_own_flags(flags, cell)
    for flag, value in flags.items():
        args += _words(flag, value)
    env = _variables(cell)
    folders: list[str] = []
    for extension in cell.extensions:
        args += extension.args
        env |= extension.env
        folders += extension.python_path
    env |= cell.env
    if folders:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, env.get("PYTHONPATH")]))
    return ServeCommand(cell.model, (*args, *cell.args), env, cell.python)


def _cache_args(cell: Cell) -> list[str]:
    flags: dict[str, object] = {"--dtype": cell.dtype, "--kv-cache-dtype": cell.kv_cache_dtype}
    for name, size in (("tensor", cell.tp), ("pipeline", cell.pp), ("decode-context", cell.dcp)):
        if size > 1:
            flags[f"--{name}-parallel-size"] = size
    flags["--block-size"] = cell.block_size
    flags["--max-model-len"] = cell.max_model_len
    if cell.chunk_size == AUTO:
        flags["--max-num-batched-tokens"] = cell.chunk_tokens
    elif cell.chunk_size != OFF:
        flags["--max-num-batched-tokens"] = cell.chunk_size
    if cell.window:
        flags["--hf-overrides"] = json.dumps(_window_overrides(cell))
    if cell.platform != "cpu":
        backend = backend_name(cell)
        flags["--attention-backend"] = "CUSTOM" if "." in backend else backend
        if needs_plugin(cell):
            flags["--worker-cls"] = settings.GPU_WORKER
    args = []
    for flag, value in _chosen(flags).items():
        args += [flag, value]
    return args


def _chosen(values: dict[str, object]) -> dict[str, str]:
    """Drops the values that leave the choice to the engine."""
    return {name: str(value) for name, value in values.items() if value not in (None, AUTO, NONE)}


def _window_overrides(cell: Cell) -> dict[str, object]:
    overrides: dict[str, object] = {"sliding_window": cell.window}
    pattern = ["sliding_attention"]
    if cell.window_layers == "alternate":
        pattern = ["full_attention", "sliding_attention"]
    if cell.layers:
        overrides["layer_types"] = (pattern * cell.layers)[: cell.layers]
    return overrides


def _graph_args(cell: Cell) -> list[str]:
    if cell.cuda_graphs == OFF or (cell.platform == "cpu" and cell.cuda_graphs == AUTO):
        return ["--enforce-eager"]
    # Piecewise graphs leave the attention call to Python, which is where some faults have to act.
    acts_in_attention = cell.fault in FAULTS and not FAULTS[cell.fault].survives_replay
    words = [*cell.args, *(f"--{name}" for name, _ in cell.flags)]
    mode_is_chosen = cell.cuda_graphs not in (AUTO, ON) or any(word.startswith(COMPILATION_FLAGS) for word in words)
    if acts_in_attention and not mode_is_chosen:
        return ["--compilation-config.cudagraph_mode=PIECEWISE"]
    return []


def _variables(cell: Cell) -> dict[str, str]:
    backend = backend_name(cell)
    env: dict[str, object] = {}
    if cell.platform == "cpu":
        env |= CPU_ENV
        if cell.cuda_graphs not in (AUTO, OFF):
            env[settings.BREAKABLE_GRAPHS] = "1"
    else:
        env[FLASHINFER_SAMPLER] = "0"  # vLLM would compile it at every start, and greedy requests never use it.
        if backend == "FLASHINFER":
            env[FLASHINFER_CUBINS] = "1"  # Or vLLM picks its decode kernel by whether a web server answers.
    if cell.platform == "cpu" or "." in backend:
        env[settings.BACKEND] = backend
    if cell.allocator == "integrated":
        env[settings.ALLOCATOR] = cell.allocator
    env[settings.PADDING] = cell.padding
    if cell.block_policy != "stock":
        env[settings.BLOCK_POLICY] = cell.block_policy
    if cell.platform == "cpu":
        env[settings.POOL_TOKENS] = cell.pool_tokens
    env[settings.FAULT] = cell.fault
    env["VLLM_KV_CACHE_LAYOUT"] = cell.layout
    if cell.runner == "v2":
        env[V2_RUNNER] = "1"
    elif cell.runner == "v1" or cell.cascade_attention == ON:  # Only the V1 runner has cascade attention.
        env[V2_RUNNER] = "0"
    if cell.prefill_side:
        env[STATE_LAYOUT] = "DS"  # NIXL transfers a convolution's state in this layout alone.
    env["CUDA_VISIBLE_DEVICES"] = cell.devices
    return _chosen(env)


def _feature_flags(cell: Cell, transfer_options: dict[str, Any]) -> dict[str, Any]:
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
    if speculation := speculation_of(cell):
        flags["speculative-config"] = _speculative_config(speculation)
    if cell.kv_connector not in (AUTO, OFF):
        flags["kv-transfer-config"] = _transfer_config(cell) | transfer_options
    return flags


def _speculative_config(asked: Speculation) -> dict[str, Any]:
    config: dict[str, Any] = {"method": asked.method, "num_speculative_tokens": asked.tokens}
    if asked.model:
        config["model"] = asked.model
    if asked.method.startswith("ngram"):
        config |= NGRAM_LOOKUP
    return config


def _transfer_config(cell: Cell) -> dict[str, Any]:
    module, _, name = cell.kv_connector.rpartition(".")
    config: dict[str, Any] = {"kv_connector": name, "kv_role": "kv_both"}
    if module:
        config["kv_connector_module_path"] = module
    if name == "OffloadingConnector":
        config["kv_connector_extra_config"] = {"cpu_bytes_to_use": OFFLOADED_BYTES[cell.platform]}
    if name == NIXL:
        config["kv_connector_extra_config"] = {"kv_lease_duration": LEASE_S}
    return config


def _add_own_flags(flags: dict[str, Any], cell: Cell) -> None:
    """Adds `cell.flags`. A dotted name goes into its flag's JSON, beside what a feature has put there."""
    for name, text in cell.flags:
        *path, last = name.split(".")
        holder = flags
        for key in path:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        value = typed(text)
        holder[last] = value if path or isinstance(value, bool | list) else text


def _words(flag: str, value: Any) -> list[str]:
    if value is True:
        return [f"--{flag}"]
    if value is False:
        return [f"--no-{flag}"]
    if isinstance(value, dict):
        return [f"--{flag}", json.dumps(value)]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}", str(value)]
