"""Lets a tracer's requests join, leave and be preempted at exact steps, so that a seed gives the same schedule.

Each request carries a cue among its `vllm_xargs`. Nothing of a round runs until all of it has arrived. From then on
the tokens of its first request are the clock, and no longer the client's.
"""

import json
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from harness.plugin import poison

CUE = "kvharness_cue"


@dataclass(frozen=True)
class Cued:
    """Holds a request with its cue, whose fields are named as those of a TracerRequest and its Round."""

    request: Any
    round_name: str
    round_size: int
    index: int
    n: int  # vLLM makes so many requests of it, each with this cue.
    after_tokens: int
    cancel_after: int | None
    abandon_at: int | None
    preempt_after: int | None
    exhaust_after: int | None
    evicts: bool


class Conductor:
    """Holds requests back from one scheduler. It calls through the scheduler's class, as FreedBlocks does."""

    def __init__(self, scheduler: Any, freed: poison.FreedBlocks | None) -> None:
        self.scheduler = scheduler
        self.freed = freed
        self.arrived: dict[str, list[Cued]] = {}
        self.round_name: str | None = None  # Of the last round that has begun.
        self.lead: Any = None
        self.held: list[Cued] = []
        self.to_abort: list[Cued] = []
        self.preempt_after: int | None = None
        self.exhaust_after: int | None = None
        self.withheld_blocks: list[Any] = []
        scheduler.add_request = self._add_request
        scheduler.update_from_output = self._update_from_output

    def _admit(self, request: Any) -> None:
        type(self.scheduler).add_request(self.scheduler, request)

    def _add_request(self, request: Any) -> None:
        cue = (getattr(request.sampling_params, "extra_args", None) or {}).get(CUE)
        if cue is None:
            self._admit(request)
            return
        cued = Cued(request, **json.loads(cue))
        if cued.round_name == self.round_name:  # It is sent a second time, and has nothing left to wait for.
            self._admit(request)
            return
        arrived = self.arrived.setdefault(cued.round_name, [])
        arrived.append(cued)
        if sum(Fraction(1, each.n) for each in arrived) == cued.round_size:
            self._begin(self.arrived.pop(cued.round_name))

    def _begin(self, arrived: list[Cued]) -> None:
        lead, *self.held = sorted(arrived, key=lambda cued: (cued.index, cued.request.request_id))
        self.round_name = lead.round_name
        self.lead = lead.request
        self.to_abort = [cued for cued in arrived if cued.cancel_after or (cued.abandon_at and cued.index)]
        self.preempt_after = lead.preempt_after
        self.exhaust_after = lead.exhaust_after if poison.has_own_pool(self.scheduler) else None
        if self.freed:
            self.freed.evicts = any(cued.evicts for cued in arrived)
        self._admit(self.lead)
        self._admit_those_due()

    def _lead_has(self, tokens: int) -> bool:
        return self.lead.is_finished() or self.lead.num_output_tokens >= tokens

    def _admit_those_due(self) -> None:
        held = self.held
        self.held = []
        for cued in held:
            if self._lead_has(cued.after_tokens):
                self._admit(cued.request)
            else:
                self.held.append(cued)

    def _abort_those_due(self) -> None:
        """Ends them while a step of theirs is in flight, as a client that hangs up does."""
        for cued in list(self.to_abort):
            is_cancelled = cued.cancel_after and cued.request.num_output_tokens >= cued.cancel_after
            if is_cancelled or (cued.abandon_at and self._lead_has(cued.abandon_at)):
                self.to_abort.remove(cued)
                self.held = [other for other in self.held if other is not cued]
                self.scheduler.finish_requests(cued.request.request_id, RequestStatus.FINISHED_ABORTED)

    def _exhaust_the_pool(self) -> None:
        """Holds on to every free block, as other requests would, until the lead has ended or nothing can run."""
        pool = self.scheduler.kv_cache_manager.block_pool
        if self.exhaust_after and self._lead_has(self.exhaust_after):
            self.exhaust_after = None
            self.withheld_blocks = pool.free_block_queue.get_all_free_blocks()
            pool.touch(self.withheld_blocks)
        if self.withheld_blocks and (self.lead.is_finished() or not self.scheduler.running):
            pool.free_blocks(self.withheld_blocks)
            self.withheld_blocks = []

    def _update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        self._abort_those_due()
        outputs = type(self.scheduler).update_from_output(self.scheduler, *args, **kwargs)
        self._admit_those_due()
        self._exhaust_the_pool()
        if self.preempt_after and self._lead_has(self.preempt_after):
            self.preempt_after = None
            self.scheduler.reset_prefix_cache(reset_running_requests=True)
        return outputs


def install() -> None:
    initialize = Scheduler.__init__

    def initialize_and_conduct(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        initialize(scheduler, *args, **kwargs)
        Conductor(scheduler, poison.watch(scheduler))

    Scheduler.__init__ = initialize_and_conduct
    poison.install_in_worker()
