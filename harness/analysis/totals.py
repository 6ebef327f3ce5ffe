"""Sums up a cell's scores, memory and timings. A failed request is never a wrong answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
from scipy.stats import binomtest

from harness.core.cell import Result
from harness.core.evidence import FLEXIBLE, STRICT, Acceptance, Completion, Evidence, Sample
from harness.store.records import Gate
from harness.util.text import percent
from harness.verdict.speed import by_concurrency, checked, disturbance_of, figures

KINDS = ("lost", "gained", "reworded")
KEPT_DIFFERENCES = 10


@dataclass(frozen=True)
class Score:
    filter: str
    n: int
    value: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Answers:
    n: int
    failed: int
    empty: int
    cut: int
    scores: dict[str, Score]

    @property
    def lead(self) -> Score | None:
        """Returns the score that stands for the cell where there is room for one."""
        return self.scores.get(FLEXIBLE) or next(iter(self.scores.values()), None)


def short_name(filter_name: str) -> str:
    return {STRICT: "strict", FLEXIBLE: "flexible"}.get(filter_name, filter_name)


def tally(samples: Sequence[Sample]) -> Answers:
    answered = [sample for sample in samples if not sample.completion.error]
    marks: dict[str, list[bool]] = {}
    for sample in answered:
        for name, is_right in sample.correct.items():
            marks.setdefault(name, []).append(is_right)
    scores = {}
    for name, found in marks.items():
        right, n = sum(found), len(found)
        scores[name] = Score(name, n, right / n, _wilson(right, n))
    return Answers(
        n=len(answered),
        failed=len(samples) - len(answered),
        empty=sum(not sample.completion.text.strip() for sample in answered),
        cut=sum(sample.completion.finish_reason == "length" for sample in answered),
        scores=scores,
    )


@cache
def _wilson(right: int, n: int) -> tuple[float, float]:
    low, high = binomtest(right, n).proportion_ci(method="wilson")
    return float(low), float(high)


@dataclass(frozen=True)
class Memory:
    """Counts the bytes in the blocks of the mean request, over all layers of one worker."""

    used_bytes: float
    tail_bytes: float
    padding_bytes: float

    @property
    def held_bytes(self) -> float:
        return self.used_bytes + self.tail_bytes + self.padding_bytes

    @property
    def wasted_share(self) -> float:
        return (self.tail_bytes + self.padding_bytes) / self.held_bytes


@dataclass(frozen=True)
class Totals:
    answers: Answers
    memory: Memory | None
    speed: dict[int, dict[str, float]]
    disturbance: str = ""
    timing_checked: bool = False


@dataclass(frozen=True)
class Differences:
    """Counts the answers that differ from the baseline's. `first` holds a few: kind, theirs and ours."""

    count: int = 0
    first: tuple[tuple[str, Sample, Sample], ...] = ()


def request_memory(evidence: Evidence) -> Memory | None:
    lengths = []
    for sample in evidence.samples:
        if not sample.completion.error:
            lengths.append(sample.completion.prompt_tokens + sample.completion.output_tokens)
    if not (evidence.geometry and evidence.geometry.groups and any(lengths)):
        return None
    groups = evidence.geometry.groups
    # Every block is as large as the widest group's pages, whichever group holds it.
    block_bytes = max(group.layers * (group.padded_page_bytes or group.page_bytes or 0) for group in groups)
    used_bytes = tail_bytes = padding_bytes = 0.0
    for group in groups:
        if not group.page_bytes or not group.block_tokens:
            return None
        filled = np.ones(1) if group.kind == "MambaSpec" else np.array(lengths) / group.block_tokens
        filled_pages = group.layers * float(filled.mean())
        held_pages = group.layers * float(np.ceil(filled).mean())
        used_bytes += filled_pages * group.page_bytes
        tail_bytes += (held_pages - filled_pages) * group.page_bytes
        padding_bytes += held_pages * (block_bytes / group.layers - group.page_bytes)
    return Memory(used_bytes, tail_bytes, padding_bytes)


def totals_of(evidence: Evidence) -> Totals:
    speed = {}
    for level, batches in by_concurrency(evidence.timings).items():
        if summary := figures(batches):
            speed[level] = summary
    return Totals(
        answers=tally(evidence.samples),
        memory=request_memory(evidence),
        speed=speed,
        disturbance=disturbance_of(evidence),
        timing_checked=checked(evidence.timings),
    )


def _kind(reference: Sample, sample: Sample) -> str | None:
    if reference.prompt_hash != sample.prompt_hash or reference.completion.error or sample.completion.error:
        return None
    for name, was_right in reference.correct.items():
        if was_right and not sample.correct.get(name, True):
            return "lost"
    if reference.correct != sample.correct:
        return "gained"
    if reference.completion.text != sample.completion.text:
        return "reworded"
    return None


def differences(baseline: Sequence[Sample], samples: Sequence[Sample]) -> Differences:
    """Finds the answers that differ, lost ones first."""
    references = {sample.id: sample for sample in baseline}
    flips = []
    for sample in samples:
        reference = references.get(sample.id)
        if reference and (kind := _kind(reference, sample)):
            flips.append((kind, reference, sample))
    flips.sort(key=lambda flip: KINDS.index(flip[0]))
    return Differences(len(flips), tuple(flips[:KEPT_DIFFERENCES]))


def _first_step_only(completion: Completion) -> Completion:
    return replace(completion, steps=completion.steps[:1], token_ids=())


def without_logprobs(result: Result) -> Result:
    """Drops what makes a judged cell large: its logprobs, and the probes that only filled the pool.

    Each answer keeps its first step, which shows that it had logprobs.
    """
    samples = []
    for sample in result.evidence.samples:
        if sample.completion.steps:
            sample = replace(sample, completion=_first_step_only(sample.completion))
        samples.append(sample)
    batches = []
    for batch in result.evidence.waves:
        if not batch.wave.tour or any(completion.failure for completion in batch.completions):
            batches.append(replace(batch, completions=tuple(map(_first_step_only, batch.completions))))
    return replace(result, evidence=replace(result.evidence, samples=tuple(samples), waves=tuple(batches)))


@dataclass(frozen=True)
class GateVerdict:
    status: Literal["pass", "fail", "no verdict"]
    reason: str


def judge_gate(gate: Gate, model: str, answers: Answers, questions: int, acceptance: Acceptance | None) -> GateVerdict:
    """Gives a verdict only if the file's model answered every question, asked as the file asks."""
    if model != gate.model:
        return GateVerdict("no verdict", f"it is for {gate.model}")
    if gate.departures:
        return GateVerdict("no verdict", f"{', '.join(gate.departures)} not as in the file")
    if answers.n < questions:
        return GateVerdict("no verdict", f"{answers.n} of {questions} questions answered")
    figures = []
    is_met = True
    for name, minimum in gate.minimums.items():
        score = answers.scores.get(name)
        if score is None or score.n < questions:
            return GateVerdict("no verdict", f"no score under {name}")
        figures.append(f"{short_name(name)} {percent(score.value)}, needs {percent(max(minimum, 0))}")
        is_met &= score.value >= minimum
    if gate.min_acceptance_length and acceptance:
        figures.append(f"acceptance length {acceptance.length:.2f}, needs {gate.min_acceptance_length:.2f}")
        is_met &= acceptance.length >= gate.min_acceptance_length
    elif gate.min_acceptance_length:
        figures.append("min_acceptance_length not checked, since no drafts were counted")
    if gate.unchecked:
        figures.append(f"{', '.join(gate.unchecked)} not checked")
    return GateVerdict("pass" if is_met else "fail", "; ".join(figures))
