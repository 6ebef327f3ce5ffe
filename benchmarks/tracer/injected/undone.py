"""Fixes of vLLM 0.30, undone as the engine starts. They are no literal reverts."""

from typing import Any

from benchmarks.tracer.injected.base import Fault, Patch

HYBRID = ("model=tiny-granite-4.0-h", "block_size=auto")


class StateHitInItsOwnStep(Fault):
    """A request may take a Mamba state from the prefix cache in the very step that computes it."""

    report = "https://github.com/vllm-project/vllm/pull/29387"
    overrides = (*HYBRID, "prefix_caching=on", "chunk_size=2048")

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.single_type_kv_cache_manager import MambaManager

        count_blocks = MambaManager.get_num_blocks_to_allocate

        def without_the_guard(manager: Any, request: str, tokens: int, hits: Any, *args: Any, **kwargs: Any) -> int:
            if len(hits) and hits[-1].block_hash in manager.cached_blocks_this_step:
                self.fire()
                manager.cached_blocks_this_step.discard(hits[-1].block_hash)
            return count_blocks(manager, request, tokens, hits, *args, **kwargs)

        patch(MambaManager, "get_num_blocks_to_allocate", without_the_guard)


class FirstTokenTakenForDecode(Fault):
    """A new request that gets one token is decoded, from the state that its block's last owner left."""

    report = "https://github.com/vllm-project/vllm/pull/32118"
    overrides = HYBRID

    def install(self, patch: Patch) -> None:
        from vllm.v1.attention.backends import mamba_attn

        split = mamba_attn.split_decodes_and_prefills

        def by_length_alone(*args: Any, **kwargs: Any) -> Any:
            counts = split(*args, **kwargs | {"treat_short_extends_as_decodes": True})
            if counts != split(*args, **kwargs):
                self.fire()
            return counts

        patch(mamba_attn, "split_decodes_and_prefills", by_length_alone)


UNDONE: tuple[type[Fault], ...] = (StateHitInItsOwnStep, FirstTokenTakenForDecode)
