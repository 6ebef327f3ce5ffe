"""A record of the steps that the scheduler hands the worker, for the harness to read."""

from typing import Any


def _rows(step: Any) -> list[Any]:
    """For each request: its name, the tokens computed and scheduled, whether it was just admitted, and new blocks.

    Then its draft tokens, and in its first step its adapter's name.
    """
    scheduled = step.num_scheduled_tokens
    rows = []
    for new in step.scheduled_new_reqs:
        rows.append((new.req_id, new.num_computed_tokens, scheduled[new.req_id], True, new.block_ids))
    cached = step.scheduled_cached_reqs
    resumed = getattr(cached, "resumed_req_ids", ())  # Without this, they come as new requests.
    for name, computed, blocks in zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True):
        rows.append((name, computed, scheduled[name], name in resumed, blocks))
    drafts = getattr(step, "scheduled_spec_decode_tokens", {})
    adapters = {new.req_id: new.lora_request.lora_name for new in step.scheduled_new_reqs if new.lora_request}
    # The runner goes on to change these lists.
    return [
        (name, *row, [list(group) for group in blocks or ()], list(drafts.get(name, ())), adapters.get(name))
        for name, *row, blocks in rows
    ]


class StepRecorder:
    def __init__(self) -> None:
        self.steps: list[Any] | None = []

    def record(self, step: Any) -> None:
        try:
            if self.steps is not None and step.num_scheduled_tokens:
                self.steps.append(_rows(step))
        except Exception:  # The scheduler of an unknown version. Recording must never end an engine.
            self.steps = None

    def take(self) -> list[Any] | None:
        """None once a step could not be read."""
        steps = self.steps
        if steps is not None:
            self.steps = []
        return steps
