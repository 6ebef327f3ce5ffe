"""Two bugs of vLLM 0.30's Mamba-2 layers under speculation, mended as the engine starts, so that each shows alone."""

from typing import Any

from benchmarks.tracer.injected.base import MODELS, Fault, Patch

MAMBA_WITH_DRAFTS = (f"model={MODELS / 'mamba-2'}", "block_size=auto", "prefix_caching=on", "speculation=ngram")


class StepWithoutDraftsMended(Fault):
    """vllm#52942: the layers are told how many drafts were last accepted, also in a step that has none."""

    overrides = MAMBA_WITH_DRAFTS

    def install(self, patch: Patch) -> None:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        super().install(patch)
        build = GPUModelRunner._build_attention_metadata

        def always_with_the_counts(runner: Any, *args: Any, use_spec_decode: bool = False, **kwargs: Any) -> Any:
            if not use_spec_decode:
                runner.num_decode_draft_tokens.np.fill(-1)
            return build(runner, *args, use_spec_decode=True, **kwargs)

        patch(GPUModelRunner, "_build_attention_metadata", always_with_the_counts)


class FirstTokenMended(Fault):
    """A prompt of one token is not padded with placeholder drafts, which its prefill would add to the state."""

    overrides = MAMBA_WITH_DRAFTS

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
