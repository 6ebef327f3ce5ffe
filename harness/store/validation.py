"""Checks stored records beyond their types. Each function returns the first flaw, or None."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime

from harness.core.evidence import Evidence, QuestionSet, TimedBatch
from harness.store.records import Manifest
from harness.verdict.records import Rules


def _repeated(keys: Iterable[Hashable]) -> Hashable | None:
    for key, times in Counter(keys).items():
        if times > 1:
            return key
    return None


def _is_positive(value: float) -> bool:
    return 0 < value < math.inf


def _is_folder_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name and len(name.encode()) <= 250


def _rules_flaw(rules: Rules) -> str | None:
    possible = {
        "margin_points": 0 < rules.margin_points <= 100,
        "false_alarm_rate": 0 < rules.false_alarm_rate < 1,
        "speed_margin_percent": 0 <= rules.speed_margin_percent < math.inf,
        "comparisons": 1 <= rules.comparisons <= 10**9,
    }
    for name, is_possible in possible.items():
        if not is_possible:
            return f"rules.{name} cannot be {getattr(rules, name)}"
    return None


def manifest_flaw(manifest: Manifest) -> str | None:
    try:
        datetime.fromisoformat(manifest.started_at)
    except ValueError:
        return f"started_at {manifest.started_at!r} is not a date"
    if not manifest.entries:
        return "it has no entries"
    for entry in manifest.entries:
        for stored_id in (entry.id, entry.exam_id, *entry.reference_ids):
            if not _is_folder_name(stored_id):
                return f"the id {stored_id[:300]!r} is not the name of a folder in this run"
    if cell_id := _repeated(entry.id for entry in manifest.entries):
        return f"it lists {cell_id} more than once"
    return _rules_flaw(manifest.rules)


def baseline_flaw(manifest: Manifest) -> str | None:
    baselines = {entry.id: entry for entry in manifest.entries if entry.baseline_id is None}
    for entry in manifest.entries:
        baseline = baselines.get(entry.baseline_id or entry.id)
        if baseline is None:
            return f"it lacks {entry.baseline_id}, the baseline of {entry.id}"
        if baseline.exam_id != entry.exam_id:
            return f"{entry.id} has another question set than its baseline"
    return None


def question_set_flaw(question_set: QuestionSet) -> str | None:
    if not question_set.questions:
        return "it has no questions"
    question_id = _repeated(question.id for question in question_set.questions)
    if question_id is not None:
        return f"it holds question {question_id} more than once"
    return None


def _timings_flaw(batches: Sequence[TimedBatch]) -> str | None:
    if _repeated((batch.reference, batch.start, batch.concurrency, batch.repeat) for batch in batches):
        return "a timed batch is stored more than once"
    for batch in batches:
        if batch.concurrency < 1 or not batch.requests:
            return "a timed batch has no requests"
        durations = [batch.window_s]
        for request in batch.requests:
            if request.error:
                continue
            durations += [request.ttft_ms, request.latency_ms]
            if request.output_tokens < 1:
                return "a timed request has neither tokens nor an error"
            if min(request.itl_ms, default=0) < 0 or not math.isfinite(sum(request.itl_ms)):
                return "a timed request has an impossible gap between tokens"
        for duration in durations:
            if not _is_positive(duration):
                return f"a timing cannot be {duration}"
    return None


def evidence_flaw(evidence: Evidence) -> str | None:
    question_id = _repeated(sample.id for sample in evidence.samples)
    if question_id is not None:
        return f"the answer to question {question_id} is stored more than once"
    if _repeated(result.wave for result in evidence.waves if not result.wave.tour):
        return "a batch of probes is stored more than once"
    return _timings_flaw(evidence.timings + evidence.reference_timings)
