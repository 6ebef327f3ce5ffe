"""Mends bugs of vLLM 0.30's Mamba-2 layers under speculation as the engine starts, so that each shows alone."""

from typing import Any

from benchmarks.tracer.injected.base import MODELS, Fault, Patch

MAMBA_WITH_DRAFTS = (f"model={MODELS / 'mamba-2'}", "block_size=auto", "prefix_caching=on", "speculation=ngram")


class TailOrderMended(Fault):
    """A prompt's last token, padded with placeholder drafts, goes before every true prefill of its batch.

    vLLM may put a chunk of a few tokens first. The token is then prefilled too, and its state keeps the placeholders.
    """

    overrides = MAMBA_WITH_DRAFTS

    def install(self, patch: Patch) -> None:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        super().install(patch)
        reorder = GPUModelRunner._may_reorder_batch

        def with_padded_tails_first(runner: Any, step: Any) -> None:
            reorder(runner, step)
            batch = runner.input_batch
            computed = batch.num_computed_tokens_cpu
            rows = [row for row in range(batch.num_reqs) if 0 < computed[row] < batch.num_prompt_tokens[row]]
            tails = [row for row in rows if batch.req_ids[row] in step.scheduled_spec_decode_tokens]
            for first, tail in zip(rows, tails, strict=False):
                if first != tail:
                    batch.swap_states(first, tail)

        patch(GPUModelRunner, "_may_reorder_batch", with_padded_tails_first)


class StepWithoutDraftsMended(TailOrderMended):
    """vllm#52942: the layers are told how many drafts were last accepted, also in a step that has none."""

    def install(self, patch: Patch) -> None:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        super().install(patch)
        build = GPUModelRunner._build_attention_metadata

        def always_with_the_counts(runner: Any, *args: Any, use_spec_decode: bool = False, **kwargs: Any) -> Any:
            if not use_spec_decode:
                runner.num_decode_draft_tokens.np.fill(-1)
            return build(runner, *args, use_spec_decode=True, **kwargs)

        patch(GPUModelRunner, "_build_attention_metadata", always_with_the_counts)


class FirstTokenMended(TailOrderMended):
    """A prompt of one token is not padded with placeholder drafts, which its prefill would add to the state."""

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler

        super().install(patch)
        schedule = Scheduler.schedule

        def without_its_padding(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            """vLLM pads nothing while a table gives the number of drafts for each width of the batch."""
            one_token_waits = any(request.num_tokens == 1 for request in scheduler.waiting)
            same_for_all_widths = [scheduler.num_spec_tokens] * (scheduler.max_num_running_reqs + 1)
            scheduler.dynamic_sd_lookup = same_for_all_widths if one_token_waits else None
            return schedule(scheduler, *args, **kwargs)

        patch(Scheduler, "schedule", without_its_padding)


class BothMended(StepWithoutDraftsMended, FirstTokenMended):
    pass


MENDED: tuple[type[Fault], ...] = (StepWithoutDraftsMended, FirstTokenMended, BothMended)
