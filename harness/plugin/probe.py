"""Reports from inside each worker what the engine really uses.

It runs in every engine, of whatever version. So it imports no adapter, and leaves out what it cannot read.
"""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
import vllm

from harness.plugin import activity, settings
from harness.plugin.counters import Counters
from harness.plugin.steps import StepRecorder
from harness.plugin.transfers import LoadWatch


def _known(**readers: Callable[[], Any]) -> dict[str, Any]:
    facts = {}
    for name, read in readers.items():
        with suppress(Exception):
            facts[name] = json.loads(json.dumps(read()))  # Anything but plain data would spoil the whole reply.
    return facts


def _backend_name(backend: type) -> str:
    path = f"{backend.__module__}.{backend.__qualname__}"
    short = {path: name for name, path in settings.CPU_BACKENDS.items()}
    builtin = path.startswith("vllm.")
    return backend.get_name() if builtin else short.get(path, path)  # type: ignore[attr-defined]


def _view(worker: Any, layer: str) -> torch.Tensor:
    cache = worker.compilation_config.static_forward_context[layer].kv_cache
    return cache if isinstance(cache, torch.Tensor) else cache[0]


def _specs_by_layer(group: Any) -> dict[str, Any]:
    """Is empty if the group's layers have one spec."""
    return getattr(getattr(group, "kv_cache_spec", group), "kv_cache_specs", None) or {}


def _main_layer(group: Any) -> str:
    """Returns the first layer with the largest page. A smaller one may be an index, with a backend of its own."""
    specs = _specs_by_layer(group)
    if not specs:
        return group.layer_names[0]
    return max(group.layer_names or specs, key=lambda name: specs[name].page_size_bytes)


def _first_view(worker: Any, group: Any) -> torch.Tensor:
    return _view(worker, _main_layer(group))


def _first_spec(group: Any) -> Any:
    if specs := _specs_by_layer(group):
        return specs[_main_layer(group)]
    return getattr(group, "kv_cache_spec", group)


def _revision(model_config: Any) -> str:
    return getattr(model_config.revision, "resolved", None) or model_config.hf_config._commit_hash


def _runner(worker: Any) -> str:
    in_v2_folders = type(worker.model_runner).__module__.startswith(("vllm.v1.worker.gpu.", "vllm.v1.worker.cpu."))
    return "v2" if in_v2_folders or worker.use_v2_model_runner else "v1"


def _group(worker: Any, index: int, group: Any) -> dict[str, Any]:
    runner, spec = worker.model_runner, _first_spec(group)

    def attention() -> Any:
        return min(runner.attn_groups[index], key=lambda each: _main_layer(group) not in each.layer_names)

    def strides_bytes() -> list[int]:
        view = _first_view(worker, group)
        return [stride * view.element_size() for stride in view.stride()]

    def kernel_block_tokens() -> int:
        return (getattr(runner, "kernel_block_sizes", None) or runner._kernel_block_sizes)[index]

    def decode_kernel() -> str:
        chosen = attention().metadata_builders[0].flashinfer_trtllm_api_decode_kernel
        return chosen.value if chosen else "flashinfer-native"

    return _known(
        kind=lambda: type(spec).__name__,
        layers=lambda: len(group.layer_names),
        backend=lambda: _backend_name(attention().backend),
        block_tokens=lambda: spec.block_size,
        kernel_block_tokens=kernel_block_tokens,
        metadata_block_tokens=lambda: attention().metadata_builders[0].kv_cache_spec.block_size,
        window_tokens=lambda: (
            (group.manager_config.params if hasattr(group, "manager_config") else spec).sliding_window
        ),
        page_bytes=lambda: spec.num_heads * spec.num_states * spec.state_content_size_bytes,
        padded_page_bytes=lambda: spec.page_size_bytes,
        page_stride_bytes=lambda: strides_bytes()[0] * (spec.block_size // kernel_block_tokens()),
        view_shape=lambda: list(_first_view(worker, group).shape),
        view_strides_bytes=strides_bytes,
        declared_layouts=lambda: [layout.name for layout in attention().backend.supported_kv_cache_layouts()],
        decode_kernel=decode_kernel,
    )


def _groups(worker: Any) -> list[Any]:
    return [group for group in worker.model_runner.kv_cache_config.kv_cache_groups if group.layer_names]


def _described_groups(worker: Any) -> list[dict[str, Any]]:
    """Describes each cache group. A pipeline stage lists those of other stages too, since it gets their block ids."""
    described = []
    for index, group in enumerate(worker.model_runner.kv_cache_config.kv_cache_groups):
        if group.layer_names or worker.parallel_config.pipeline_parallel_size > 1:
            described.append(_group(worker, index, group))
    return described


def _layer_indices(worker: Any) -> list[int]:
    from vllm.model_executor.models.utils import extract_layer_index

    indices: set[int] = set()
    for group in _groups(worker):
        indices.update(map(extract_layer_index, group.layer_names))
    return sorted(indices)


def _allocator(worker: Any) -> str:
    ours = sys.modules.get("harness.plugin.allocator")
    owned = ours and all(ours.owns(_first_view(worker, group)) for group in _groups(worker))
    return "integrated" if owned else "stock"


def _pool_bytes(worker: Any) -> int:
    storages = [_view(worker, layer).untyped_storage() for group in _groups(worker) for layer in group.layer_names]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _features(config: Any) -> dict[str, Any]:
    def cuda_graphs() -> str:
        mode = config.compilation_config.cudagraph_mode.name.lower()
        return "off" if config.model_config.enforce_eager or mode == "none" else mode

    return _known(
        cuda_graphs=cuda_graphs,
        graph_sizes=lambda: [] if cuda_graphs() == "off" else sorted(config.compilation_config.cudagraph_capture_sizes),
        chunked_prefill=lambda: config.scheduler_config.enable_chunked_prefill,
        async_scheduling=lambda: bool(config.scheduler_config.async_scheduling),
        speculation=lambda: config.speculative_config.method if config.speculative_config else "off",
        draft_tokens=lambda: config.speculative_config.num_speculative_tokens,
        lookup_tokens=lambda: config.speculative_config.prompt_lookup_max,
        cascade_attention=lambda: not config.model_config.disable_cascade_attn,
        kv_connector=lambda: (config.kv_transfer_config and config.kv_transfer_config.kv_connector) or "off",
        recomputes_failed_loads=lambda: config.kv_transfer_config.kv_load_failure_policy == "recompute",
        max_loras=lambda: config.lora_config.max_loras if config.lora_config else 0,
    )


def _follows_cues(config: Any) -> bool:
    """Says no where a round is spread over several schedulers, or where tokens reach the client in bunches."""
    is_plain = config.parallel_config.data_parallel_size == config.scheduler_config.stream_interval == 1
    return is_plain and "harness.plugin.cues" in sys.modules


def _config_value(config: Any, flag: str) -> Any:
    """Finds a flag's value, which is mostly a field of that name in one part of vLLM's config."""
    field, *path = flag.replace("-", "_").split(".")
    parts = [part for name, part in vars(config).items() if name.endswith("_config")]
    value = next(getattr(part, field) for part in (config, *parts) if hasattr(part, field))
    for key in path:
        value = value[key] if isinstance(value, dict) else getattr(value, key)
    return value.name if isinstance(value, Enum) and not isinstance(value, int) else value


def _connector() -> Any:
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    return get_kv_transfer_group() if has_kv_transfer_group() else None


class Probe:
    """Holds the methods that vLLM mixes into its worker, and that `/collective_rpc` calls."""

    def kvharness_geometry(self: Any) -> dict[str, Any]:
        config: Any = getattr(self, "vllm_config", None)
        return _known(
            vllm_version=lambda: vllm.__version__,
            torch_version=lambda: str(torch.__version__),
            model_revision=lambda: _revision(config.model_config),
            runner=lambda: _runner(self),
            allocator=lambda: _allocator(self),
            padding=lambda: getattr(self, "padding", "none"),
            block_policy=lambda: getattr(self, "block_policy", "stock"),
            layout=lambda: config.cache_config.kv_cache_layout,
            dtype=lambda: str(config.model_config.dtype).removeprefix("torch."),
            kv_cache_dtype=lambda: config.cache_config.cache_dtype,
            tp=lambda: config.parallel_config.tensor_parallel_size,
            pp=lambda: config.parallel_config.pipeline_parallel_size,
            dcp=lambda: config.parallel_config.decode_context_parallel_size,
            dcp_interleave=lambda: config.parallel_config.cp_kv_cache_interleave_size,
            layer_indices=lambda: _layer_indices(self),
            blocks=lambda: self.model_runner.kv_cache_config.num_blocks,
            pool_bytes=lambda: _pool_bytes(self),
            chunk_tokens=lambda: config.scheduler_config.max_num_batched_tokens,
            max_model_tokens=lambda: config.model_config.max_model_len,
            max_requests=lambda: min(
                config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens
            ),
            prefix_caching=lambda: config.cache_config.enable_prefix_caching,
            follows_cues=lambda: _follows_cues(config),
            can_sleep=lambda: config.model_config.enable_sleep_mode or hasattr(self, "kvharness_kernels"),
            match_tokens=lambda: config.cache_config.prefix_match_unit,
            groups=lambda: _described_groups(self),
        ) | _features(config)

    def kvharness_config_values(self: Any, *flags: str) -> dict[str, Any]:
        return _known(**{flag: partial(_config_value, self.vllm_config, flag) for flag in flags})

    def kvharness_activity(self: Any) -> dict[str, int]:
        """Returns what features have done since its first call."""
        if "kvharness_active" not in vars(self):
            self.kvharness_active = activity.start_counting(self.model_runner)
            connector = _connector()
            if hasattr(connector, "get_transfer_results"):
                self.kvharness_loads = LoadWatch(connector, self.kvharness_active)
        return self.kvharness_active

    def kvharness_hold_load(self: Any, request_id: str) -> list[str]:
        """Makes a request's load last until the request is cancelled. The answer is empty until that load has begun."""
        self.kvharness_activity()
        return self.kvharness_loads.hold(request_id) if "kvharness_loads" in vars(self) else []

    def kvharness_missing_modules(self, *names: str) -> list[str]:
        return [name for name in names if name not in sys.modules]

    def kvharness_false_claims(self, *claims: str) -> list[str]:
        """Lists the claims `module:name` whose value, or what it returns when called, is false. It imports nothing."""
        values = {c: getattr(sys.modules.get(c.partition(":")[0]), c.partition(":")[2], None) for c in claims}
        return [claim for claim, value in values.items() if not (value() if callable(value) else value)]

    def kvharness_counters(self: Any) -> dict[str, int]:
        """Returns the counts since its first call, or nothing if this version's pool cannot be read."""
        if "kvharness_counts" not in vars(self):
            geometry = self.kvharness_geometry()
            groups = geometry.get("groups", [])
            paging = [group for group in groups if group["kind"] != "MambaSpec"] or groups
            if not (paging and "block_tokens" in paging[0] and "blocks" in geometry):
                return {}
            windows = [group["window_tokens"] for group in groups if group.get("window_tokens")]
            block_tokens = paging[0]["block_tokens"]
            by_group = [group.get("block_tokens", block_tokens) for group in groups]
            self.kvharness_counts = Counters(geometry["blocks"], block_tokens, min(windows, default=None), by_group)
            execute_model = self.execute_model

            def counted(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
                self.kvharness_counts.observe(scheduler_output)
                return execute_model(scheduler_output, *args, **kwargs)

            self.execute_model = counted
        return self.kvharness_counts.snapshot() | _known(counts=self.kvharness_activity).get("counts", {})

    def kvharness_steps(self: Any) -> list[Any] | None:
        """The scheduler's steps since the last call. The first call starts the recording."""
        if "kvharness_recorder" not in vars(self):
            self.kvharness_recorder = StepRecorder(self)
        return self.kvharness_recorder.take()

    def kvharness_stop_counting(self: Any) -> None:
        if vars(self).pop("kvharness_counts", None):
            del self.execute_model
