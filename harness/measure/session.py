"""Everything that is measured on one running server, in order: exam, probes, timings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness.core.evidence import Evidence, Geometry, ProbeBatch, ProbeBatchResult, QuestionSet, Sample
from harness.core.settings import AccuracySettings, ProbeSettings, TimingSettings
from harness.measure.accuracy import Score, take_exam
from harness.measure.client import Client, Endpoint
from harness.measure.conditions import confirm
from harness.measure.probe_plan import calm_waves, plan_waves
from harness.measure.probes import run_probes
from harness.measure.timing import time_server
from harness.measure.words import vocabulary

FLOOR_QUESTIONS = 32

ShouldStop = Callable[[Sample | ProbeBatchResult], bool]


@dataclass(frozen=True)
class Workload:
    """`waves` are the reference's probes, where there is one. A `calm` run asks each once, undisturbed."""

    exam: QuestionSet
    score: Score
    accuracy: AccuracySettings
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    timing: TimingSettings = field(default_factory=TimingSettings)
    block_sizes: tuple[int, ...] = ()
    waves: tuple[ProbeBatch, ...] = ()
    calm: bool = False

    def for_floor(self, baseline: Evidence) -> "Workload":
        asked = self.exam.questions[: min(FLOOR_QUESTIONS, self.accuracy.logprob_questions)]
        exam = replace(self.exam, questions=asked)
        return replace(self, exam=exam, timing=TimingSettings(), waves=planned_waves(baseline), calm=True)


def planned_waves(evidence: Evidence) -> tuple[ProbeBatch, ...]:
    """The probes that this evidence answered, without the tour, which depends on each engine's pool."""
    return tuple(result.wave for result in evidence.waves if not result.wave.tour)


async def measure(
    endpoint: Endpoint,
    geometry: Geometry | None,
    workload: Workload,
    should_stop: ShouldStop = lambda _: False,
) -> Evidence:
    stopped = False

    def watch(news: Sample | ProbeBatchResult) -> bool:
        nonlocal stopped
        stopped = should_stop(news)
        return stopped

    known = geometry or Geometry()
    async with Client(endpoint) as client:
        await client.counters()  # Starts the worker's counting, so that it knows every block used.
        samples = await take_exam(client, workload.exam, workload.score, workload.accuracy, watch)
        evidence = Evidence(geometry, samples)
        if stopped or evidence.failures:
            return replace(evidence, stopped_early=stopped)
        words = await vocabulary(client)
        if workload.probes.enabled and endpoint.logprobs:
            plan = workload.waves or plan_waves(words, known, workload.block_sizes, workload.probes.copy_tokens)
            if workload.calm:
                plan = calm_waves(plan)
            tour_tokens = None if workload.calm else workload.probes.max_tour_tokens
            start = await client.counters()
            waves = await run_probes(client, plan, known, tour_tokens, watch)
            evidence = replace(evidence, waves=waves, conditions=confirm(start, waves, known))
            if stopped or evidence.failures:
                return replace(evidence, stopped_early=stopped)
        return replace(evidence, timings=await time_server(client, words, workload.timing))
