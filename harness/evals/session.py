"""Measures one running deployment: its questions, then its probes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness.client.http import Client, Endpoint
from harness.core.evidence import Acceptance, Evidence, Geometry, ProbeBatch, ProbeBatchResult, QuestionSet, Sample
from harness.core.settings import AccuracySettings, ProbeSettings
from harness.evals.accuracy import Score, ask_questions
from harness.evals.probe_plan import calm_batches, plan_probes
from harness.evals.probes import confirm, run_probes
from harness.evals.words import Vocabulary, vocabulary, words_that_fit
from harness.util.text import count

FLOOR_QUESTIONS = 32
MAX_PROBED_TOKENS = 16_384  # A longer prompt could outlast the timeout on a CPU.

ShouldStop = Callable[[Sample | ProbeBatchResult], bool]


@dataclass(frozen=True)
class EvalWorkload:
    """Says what to ask. `batches` are the reference's probes, and a `calm` run asks each once, undisturbed."""

    question_set: QuestionSet
    score: Score
    accuracy: AccuracySettings
    probes: ProbeSettings = field(default_factory=ProbeSettings)
    block_sizes: tuple[int, ...] = ()
    batches: tuple[ProbeBatch, ...] = ()
    calm: bool = False
    context_tokens: int | None = None  # The length that one more probe should come near.
    on_phase: Callable[[str], None] = field(default=lambda _: None, compare=False, repr=False)

    def for_floor(self, baseline: Evidence) -> "EvalWorkload":
        """Returns the few questions, and the baseline's probes, that a noise-floor engine answers."""
        asked = self.question_set.questions[: min(FLOOR_QUESTIONS, self.accuracy.logprob_questions)]
        question_set = replace(self.question_set, questions=asked)
        batches = planned_batches(baseline)
        return replace(self, question_set=question_set, batches=batches, calm=True)


def planned_batches(evidence: Evidence) -> tuple[ProbeBatch, ...]:
    """Lists the probes that this evidence answered, without those that filled its engine's own pool."""
    return tuple(result.wave for result in evidence.waves if not result.wave.tour)


async def _send_probes(
    client: Client, words: Vocabulary, evidence: Evidence, workload: EvalWorkload, should_stop: ShouldStop
) -> Evidence:
    geometry = evidence.geometry or Geometry()
    plan = workload.batches
    if not plan:
        longest = 0
        if workload.context_tokens:
            longest = await words_that_fit(client, words, min(workload.context_tokens, MAX_PROBED_TOKENS))
        plan = plan_probes(words, geometry, workload.block_sizes, workload.probes.copy_tokens, longest)
    max_fill_tokens: int | None = workload.probes.max_tour_tokens
    if workload.calm:
        plan = calm_batches(plan)
        max_fill_tokens = None
    start = await client.counters()
    results = await run_probes(client, plan, geometry, max_fill_tokens, should_stop)
    return replace(evidence, waves=results, conditions=confirm(start, results, geometry))


async def _draft_counts(client: Client) -> tuple[int, int]:
    metrics = await client.metrics()
    return metrics.get("draft_steps", 0), metrics.get("accepted_tokens", 0)


async def _ask(client: Client, geometry: Geometry | None, workload: EvalWorkload, should_stop: ShouldStop) -> Evidence:
    """Asks the questions, and counts the drafts of their answers alone."""
    speculates = geometry and geometry.draft_tokens
    before = await _draft_counts(client) if speculates else None
    samples = await ask_questions(client, workload.question_set, workload.score, workload.accuracy, should_stop)
    evidence = Evidence(geometry, samples)
    if before is None or evidence.failures:
        return evidence
    steps, accepted = await _draft_counts(client)
    return replace(evidence, acceptance=Acceptance(steps - before[0], accepted - before[1]))


async def measure(
    endpoint: Endpoint,
    geometry: Geometry | None,
    workload: EvalWorkload,
    should_stop: ShouldStop = lambda _: False,
) -> Evidence:
    """Runs the phases in order. A failed request, or an alarm from `should_stop`, ends them."""
    stopped = False

    def watch(answer: Sample | ProbeBatchResult) -> bool:
        nonlocal stopped
        stopped = should_stop(answer)
        return stopped

    async with Client(endpoint) as client:
        await client.counters()  # Starts the workers' counting, so that they know every block used.
        workload.on_phase(f"asking {count(len(workload.question_set.questions), 'question')}")
        evidence = await _ask(client, geometry, workload, watch)
        if stopped or evidence.failures:
            return replace(evidence, stopped_early=stopped)
        if workload.probes.enabled and endpoint.logprobs and not endpoint.chat_only:
            workload.on_phase("sending probes")
            evidence = await _send_probes(client, await vocabulary(client), evidence, workload, watch)
        return replace(evidence, stopped_early=stopped)
