"""The command line that gives a cell's configuration."""

import json
import os
from dataclasses import replace

from harness.core.cell import AUTO, NONE, OFF, ON, Cell
from harness.core.serve_command import ServeCommand
from harness.engine.feature_flags import feature_args
from harness.engine.on_gpu import gpu_env, graph_args
from harness.plugin import settings

CPU_ENV = {settings.PLATFORM: "cpu"}
V2_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"


def backend_name(cell: Cell) -> str:
    """The backend as the engine knows it: a YAML extension's is its class path."""
    paths = (extension.class_path for extension in cell.extensions if extension.name == cell.backend)
    return next(paths, None) or cell.backend


def needs_plugin(cell: Cell) -> bool:
    """Whether the engine runs code of ours other than the probe."""
    stock = cell.padding == NONE and cell.allocator != "integrated" and cell.block_policy == "stock"
    return cell.platform == "cpu" or cell.faulty or not stock


def _window_overrides(cell: Cell) -> dict[str, object]:
    pattern = ["full_attention", "sliding_attention"] if cell.window_layers == "alternate" else ["sliding_attention"]
    kinds = [pattern[layer % len(pattern)] for layer in range(cell.layers or 0)]
    return {"sliding_window": cell.window} | ({"layer_types": kinds} if kinds else {})


def _runner(cell: Cell) -> str:
    """Only V1 has cascade attention, and vLLM does not choose its runner by that."""
    return "v1" if cell.runner == AUTO and cell.cascade_attention == ON else cell.runner


def serve_command(cell: Cell) -> ServeCommand:
    """Returns the command of the server that answers. It holds that of the prefill server, if the cell has one."""
    command = _one_server(cell, "kv_consumer")
    if cell.prefill_side is None:
        return command
    return replace(command, prefill=_one_server(cell.prefill_side, "kv_producer"))


def _one_server(cell: Cell, kv_role: str) -> ServeCommand:
    on_cpu = cell.platform == "cpu"
    backend = backend_name(cell)
    plugin_loads_backend = on_cpu or "." in backend
    backend_flag = "CUSTOM" if plugin_loads_backend else backend
    flags = {
        "--dtype": cell.dtype,
        "--kv-cache-dtype": cell.kv_cache_dtype,
        "--tensor-parallel-size": cell.tp if cell.tp > 1 else None,
        "--pipeline-parallel-size": cell.pp if cell.pp > 1 else None,
        "--decode-context-parallel-size": cell.dcp if cell.dcp > 1 else None,
        "--block-size": cell.block_size,
        "--max-model-len": cell.max_model_len,
        "--max-num-batched-tokens": {AUTO: cell.chunk_tokens, OFF: None}.get(cell.chunk_size, cell.chunk_size),
        "--hf-overrides": cell.window and json.dumps(_window_overrides(cell)),
        "--attention-backend": None if on_cpu else backend_flag,
        "--worker-cls": settings.GPU_WORKER if needs_plugin(cell) and not on_cpu else None,
    }
    variables = {
        settings.BACKEND: backend if plugin_loads_backend else None,
        settings.ALLOCATOR: "integrated" if cell.allocator == "integrated" else None,
        settings.PADDING: cell.padding,
        settings.BLOCK_POLICY: None if cell.block_policy == "stock" else cell.block_policy,
        settings.POOL_TOKENS: cell.pool_tokens if on_cpu else None,
        settings.FAULT: cell.fault,
        "VLLM_KV_CACHE_LAYOUT": cell.layout,
        V2_RUNNER: {"v1": "0", "v2": "1"}.get(_runner(cell)),
        "CUDA_VISIBLE_DEVICES": cell.devices,
    }
    unset = (None, AUTO, NONE)
    args = [str(part) for flag, value in flags.items() if value not in unset for part in (flag, value)]
    env = dict(CPU_ENV) if on_cpu else gpu_env(cell)
    if cell.cuda_graphs == OFF or (on_cpu and cell.cuda_graphs == AUTO):
        args.append("--enforce-eager")
    else:
        args += graph_args(cell)
        if on_cpu:
            env[settings.BREAKABLE_GRAPHS] = "1"
    args += feature_args(cell, kv_role)
    env |= {name: str(value) for name, value in variables.items() if value not in unset}
    for extension in cell.extensions:
        args += extension.args
        env |= extension.env
    env |= cell.env
    if folders := [folder for extension in cell.extensions for folder in extension.python_path]:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, env.get("PYTHONPATH")]))
    return ServeCommand(cell.model, (*args, *cell.args), env, cell.python)
