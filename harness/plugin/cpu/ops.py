"""torch stand-ins for the compiled ops that vLLM's CPU worker calls."""

from collections.abc import Callable
from typing import Any

import torch


def compute_slot_mapping(
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_size: int,
) -> None:
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(rows)]
    slot_mapping[: len(rows)] = block_table[rows, positions // block_size] * block_size + positions % block_size


def zero_blocks(runner: Any, block_ids: list[int]) -> None:
    """vLLM's CPU runner takes these ids for kernel blocks, and so wipes other sequences' pages after a split."""
    for layer in runner.compilation_config.static_forward_context.values():
        cache = getattr(layer, "kv_cache", None)
        if isinstance(cache, torch.Tensor) and cache.numel():
            cache.unflatten(0, (runner.kv_cache_config.num_blocks, -1))[block_ids] = 0


def spare_seeded_generators(runner: Any) -> None:
    """vLLM's V1 runner samples after every chunk of a prompt, and then winds a seeded request's generator back.

    A CPU's generator cannot be wound back. So it is kept out of the steps whose sample is thrown away.
    """
    sample_tokens = runner.sample_tokens

    def sample_without_them(*args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        spared = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return sample_tokens(*args, **kwargs)
        finally:
            generators.update(spared)

    runner.sample_tokens = sample_without_them


def make_stage_inputs(runner: Any) -> None:
    """Gives a later pipeline stage its input buffers. vLLM makes them in a profiling run, which a CPU skips."""
    if runner.parallel_config.pipeline_parallel_size > 1:
        make = runner.get_model().make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, runner.model_config.dtype, runner.device)


def stand_in(*ops: Callable[..., Any]) -> None:
    for op in ops:
        setattr(torch.ops._C, op.__name__, op)


def install() -> None:
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slot_mapping
