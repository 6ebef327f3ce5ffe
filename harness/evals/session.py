"""Everything that is measured on one running server, in order: questions, probes, timings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness.client.http import Client, Endpoint
from harness.core.evidence import Evidence, Geometry, ProbeBatch, ProbeBatchResult, QuestionSet, Sample
from harness.core.settings import AccuracySettings, ProbeSettings, TimingSettings
from harness.evals.accuracy import Score, take_exam
from harness.evals.conditions import confirm
from harness.evals.probe_plan import calm_waves, plan_waves
from harness.evals.probes import run_probes
from harness.evals.timing import time_server
from harness.evals.words import vocabulary, words_that_fit

FLOOR_QUESTIONS = 32
MAX_PROBED_TOKENS = 16_384  # A longer prompt could outlast the timeout on a CPU.

ShouldStop = Callable[[Sample | ProbeBatchResult], bool]


@dataclass(frozen=True)
class Workload:
    """`waves` are the reference's probes, where there is one. A `calm` run asks each once, undisturbed.

    `on_phase` is told the name of each phase as it starts.
    """

    exam: QuestionSet
    score: Score
    accuracy: AccuracySettings
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    timing: TimingSettings = field(default_factory=TimingSettings)
    block_sizes: tuple[int, ...] = ()
    waves: tuple[ProbeBatch, ...] = ()
    calm: bool = False
    context_tokens: int | None = None  # The length that one more probe should come near.
    on_phase: Callable[[str], None] = field(default=lambda _: None, compare=False, repr=False)

    def for_floor(self, baseline: Evidence) -> "Workload":
        asked = self.exam.questions[: min(FLOOR_QUESTIONS, self.accuracy.logprob_questions)]
        exam = replace(self.exam, questions=asked)
        return replace(self, exam=exam, timing=TimingSettings(), waves=planned_waves(baseline), calm=True)


def planned_waves(evidence: Evidence) -> tuple[ProbeBatch, ...]:
    """The probes that this evidence answered, without those that cycled its engine's own pool."""
    return tuple(result.wave for result in evidence.waves if not result.wave.tour)


async def measure(
    endpoint: Endpoint,
    geometry: Geometry | None,
    workload: Workload,
    should_stop: ShouldStop = lambda _: False,
) -> Evidence:
    stopped = False

    def watch(answer: Sample | ProbeBatchResult) -> bool:
        nonlocal stopped
        stopped = should_stop(answer)
        return stopped

    known_geometry = geometry or Geometry()
    async with Client(endpoint) as client:
        await client.counters()  # Starts the worker's counting, so that it knows every block used.
        workload.on_phase(f"asking {len(workload.exam.questions)} question(s)")
        samples = await take_exam(client, workload.exam, workload.score, workload.accuracy, watch)
        evidence = Evidence(geometry, samples)
        if stopped or evidence.failures:
            return replace(evidence, stopped_early=stopped)
        words = await vocabulary(client)
        if workload.probes.enabled and endpoint.logprobs and not endpoint.chat_only:
            workload.on_phase("sending probes")
            long_prompt = 0
            if workload.context_tokens and not workload.waves:
                long_prompt = await words_that_fit(client, words, min(workload.context_tokens, MAX_PROBED_TOKENS))
            plan = workload.waves or plan_waves(
                words, known_geometry, workload.block_sizes, workload.probes.copy_tokens, long_prompt
            )
            if workload.calm:
                plan = calm_waves(plan)
            cycle_tokens = None if workload.calm else workload.probes.max_tour_tokens
            start = await client.counters()
            waves = await run_probes(client, plan, known_geometry, cycle_tokens, watch)
            evidence = replace(evidence, waves=waves, conditions=confirm(start, waves, known_geometry))
            if stopped or evidence.failures:
                return replace(evidence, stopped_early=stopped)
        if workload.timing.concurrency:
            workload.on_phase("timing")
        return replace(evidence, timings=await time_server(client, words, workload.timing))
