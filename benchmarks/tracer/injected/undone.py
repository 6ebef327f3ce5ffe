"""Fixes of vLLM 0.30 that are undone as the engine starts. They are no literal reverts."""

from typing import Any

from benchmarks.tracer.injected.base import WINDOW, Fault, Patch
from benchmarks.tracer.injected.mended import BothMended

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


class PaddedTailTakenForPrefill(BothMended):
    """A prompt's last token, padded with placeholder drafts, is prefilled. Its state then keeps the placeholders."""

    report = "https://github.com/vllm-project/vllm/pull/55178"

    def install(self, patch: Patch) -> None:
        from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder as Builder

        super().install(patch)
        compute = Builder._compute_common_metadata

        def without_the_drafts(builder: Any, batch: Any, *, num_decode_draft_tokens_cpu: Any = None, **kw: Any) -> Any:
            if num_decode_draft_tokens_cpu is not None:
                drafts = num_decode_draft_tokens_cpu[: batch.num_reqs]
                if (batch.is_prefilling[: batch.num_reqs] & (drafts > 0)).any():
                    self.fire()
            return compute(builder, batch, **kw)

        patch(Builder, "_compute_common_metadata", without_the_drafts)


class LoadEvictsAnotherGroupsHit(Fault):
    """One group takes blocks for a connector's tokens before the next group has claimed its cached ones."""

    report = "https://github.com/vllm-project/vllm/issues/33775"
    overrides = (*WINDOW, "kv_connector=OffloadingConnector")

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator

        def group_by_group(coordinator: Any, request_id: str, **request: Any) -> None:
            managers = coordinator.single_type_managers
            if any(request_id in manager.num_cached_block for manager in managers):
                return
            tokens = (request["num_local_computed_tokens"], request["num_external_computed_tokens"])
            for manager, hits in zip(managers, request["new_computed_blocks"], strict=True):
                if any(block.block_hash is None and not block.is_null for block in hits):
                    self.fire()
                manager.add_local_computed_blocks(request_id, hits, *tokens)
                if request["num_external_computed_tokens"]:
                    manager.allocate_external_computed_blocks(request_id, *tokens)

        patch(KVCacheCoordinator, "allocate_new_computed_blocks", group_by_group)


UNDONE: tuple[type[Fault], ...] = (
    StateHitInItsOwnStep,
    FirstTokenTakenForDecode,
    PaddedTailTakenForPrefill,
    LoadEvictsAnotherGroupsHit,
)
