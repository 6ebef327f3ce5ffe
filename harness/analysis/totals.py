"""What a report needs of a cell's long lists of answers and timings."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.memory import Memory, request_memory
from harness.analysis.scores import Answers, tally
from harness.core.evidence import Evidence, Sample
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
