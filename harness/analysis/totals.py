"""What a report needs of a cell's long lists of answers and timings."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from harness.analysis.memory import Memory, request_memory
from harness.analysis.scores import Answers, tally
from harness.core.cell import Result
from harness.core.evidence import Completion, Evidence, Sample
from harness.verdict.disturbance import checked, disturbance
from harness.verdict.latency import by_concurrency, figures
from harness.verdict.speed import throughput_interval

KINDS = ("lost", "gained", "reworded")
KEPT_DIFFERENCES = 10


@dataclass(frozen=True)
class Totals:
    answers: Answers
    memory: Memory | None
    speed: dict[int, dict[str, float]]
    throughput_interval: tuple[float, float] | None = None  # At the highest concurrency.
    disturbance: str = ""
    timing_checked: bool = False


@dataclass(frozen=True)
class Differences:
    """How many answers differ from the baseline's, and the first few of `differing`."""

    count: int = 0
    first: tuple[tuple[str, Sample, Sample], ...] = ()


def _kind(reference: Sample, sample: Sample) -> str | None:
    if reference.prompt_hash != sample.prompt_hash or reference.completion.error or sample.completion.error:
        return None
    if reference.correct != sample.correct:
        lost = any(right and not sample.correct.get(name, True) for name, right in reference.correct.items())
        return "lost" if lost else "gained"
    return "reworded" if reference.completion.text != sample.completion.text else None


def differing(baseline: Sequence[Sample], samples: Sequence[Sample]) -> list[tuple[str, Sample, Sample]]:
    """Kind, the baseline's sample and the cell's; lost answers first."""
    references = {sample.id: sample for sample in baseline}
    flips = []
    for sample in samples:
        reference = references.get(sample.id)
        if reference and (kind := _kind(reference, sample)):
            flips.append((kind, reference, sample))
    return sorted(flips, key=lambda flip: KINDS.index(flip[0]))


def differences(baseline: Sequence[Sample], samples: Sequence[Sample]) -> Differences:
    flips = differing(baseline, samples)
    return Differences(len(flips), tuple(flips[:KEPT_DIFFERENCES]))


def totals_of(evidence: Evidence) -> Totals:
    levels = by_concurrency(evidence.timings)
    speed = {level: summary for level, batches in levels.items() if (summary := figures(batches))}
    return Totals(
        answers=tally(evidence.samples),
        memory=request_memory(evidence),
        speed=speed,
        throughput_interval=throughput_interval(levels[max(speed)]) if speed else None,
        disturbance=disturbance(evidence.timings),
        timing_checked=checked(evidence.timings),
    )


def _first_step_only(completion: Completion) -> Completion:
    return replace(completion, steps=completion.steps[:1], token_ids=())


def without_logprobs(result: Result, shown: Collection[int] = ()) -> Result:
    """Drops what makes a judged cell large: its logprobs, and the probes that only filled the pool.

    Each answer keeps its first step, and those to the questions in `shown` keep all.
    """
    samples = []
    for sample in result.evidence.samples:
        if sample.completion.steps and sample.id not in shown:
            sample = replace(sample, completion=_first_step_only(sample.completion))
        samples.append(sample)
    batches = []
    for batch in result.evidence.waves:
        if not batch.wave.tour or any(completion.failure for completion in batch.completions):
            batches.append(replace(batch, completions=tuple(map(_first_step_only, batch.completions))))
    return replace(result, evidence=replace(result.evidence, samples=tuple(samples), waves=tuple(batches)))
