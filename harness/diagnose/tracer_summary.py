"""A tracer's diagnosis under the keys of diagnosis.json."""

from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import log_softmax

from harness.cases.verification import failure_in_words
from harness.diagnose.bundle import findings, versions
from harness.diagnose.search.locate import location_at
from harness.diagnose.search.needs import needed, needs_in_words
from harness.diagnose.search.tracer_investigate import TracerDiagnosis
from harness.diagnose.search.tracer_trials import Sighting, Symptom
from harness.diagnose.tracer_case import TracerCase
from harness.kinds.tokens import BANK_SIZE
from harness.plugin import settings
from harness.tracer.model.checkpoint import token_name
from harness.verdict.tracer import judge_trace

SHOWN_LOGPROBS = 5
NOT_REPEATABLE = "The failure did not come again on a fresh engine, so nothing was reduced and no need was tested."


def _top_logprobs(tag: str, bank: int, logits: np.ndarray) -> dict[str, float]:
    """Among the tokens that the server listed. Empty if it sent NaN."""
    slots = np.flatnonzero(~np.isnan(logits))
    if not len(slots):
        return {}
    logprobs = log_softmax(logits[slots])
    order = np.argsort(-logprobs)[:SHOWN_LOGPROBS]
    return {token_name(tag, bank * BANK_SIZE + int(slots[at])): float(logprobs[at]) for at in order}


def _wrong_step(smallest: Sighting) -> dict[str, Any]:
    """A crash or a false hit has none."""
    errors = smallest.served.answer.errors
    expected: dict[str, float] = {}
    actual: dict[str, float] = {}
    if errors and smallest.symptom is Symptom.WRONG:
        row = int(np.searchsorted(errors.positions, smallest.position))
        tag = smallest.server.tracer.spec.tag
        expected = _top_logprobs(tag, int(errors.banks[row]), errors.logits[row])
        actual = _top_logprobs(tag, int(errors.banks[row]), errors.logits[row] + errors.residuals[row])
    return {
        "expected": next(iter(expected), ""),
        "actual": next(iter(actual), ""),
        "expected_logprobs": expected,
        "actual_logprobs": actual,
    }


def _smallest_in_words(smallest: Sighting) -> str:
    if smallest.symptom is Symptom.CRASH:
        return failure_in_words(smallest, "ends the engine")
    if smallest.symptom is Symptom.FALSE_HIT:
        return failure_in_words(smallest, f"gets {smallest.served.pieces[0].start} tokens from the cache")
    return failure_in_words(smallest)


def summarise_tracer(case: TracerCase, diagnosis: TracerDiagnosis, crash_cause: str | None) -> dict[str, Any]:
    """A crash is an `error`: a failed request is no wrong answer."""
    smallest = diagnosis.smallest
    server = smallest.server
    trace = diagnosis.trace
    engine = case.engine(server.setup)
    location = location_at(
        server.geometry,
        prompt_tokens=len(smallest.request.prompt),
        context_tokens=smallest.position + 1,
        alone=len(smallest.rounds[-1].requests) == 1,
        fresh_pool=not needed(diagnosis.experiments) & {"recycled", "high ids"},
    )
    status = "regression"
    reason = judge_trace(trace).reason
    if smallest.symptom is Symptom.CRASH:
        status = "error"
        reason = f"the tracer's engine crashes: {crash_cause or trace.failures[0]}"
    summary: dict[str, Any] = {
        "status": status,
        "injected_fault": engine.command.env.get(settings.FAULT),
        "command": engine.command.shell(),
        "reference": "the tracer's oracle",
        "settings": case.needed(server.setup),
        "needs": needs_in_words(diagnosis.experiments),
        "requests": smallest.requests,
        "minimal": diagnosis.minimal,
        "location": asdict(location),
        "prompt": " ".join(token_name(engine.spec.tag, token) for token in smallest.request.prompt),
        **_wrong_step(smallest),
        "suspects": [asdict(suspect) for suspect in diagnosis.suspects],
        "versions": versions(server.geometry, engine.command),
        "method": "tracer",
        **findings(diagnosis.experiments, diagnosis.signs),
        "notes": [*engine.notes, *([] if diagnosis.repeatable else [NOT_REPEATABLE])],
        "symptom": str(smallest.symptom),
        "reason": reason,
        "fault": trace.fault and asdict(trace.fault),
        "smallest": _smallest_in_words(smallest),
        "real_command": case.blended(server.setup).shell(),
    }
    if trace.fault and trace.fault.conditions:
        summary["observations"].append(f"every wrong step had: {', '.join(trace.fault.conditions)}")
    return summary
