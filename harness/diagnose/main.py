"""Runs a diagnosis on real engines: with the tracer first, and with probes if that finds nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness.cases.case import write_bundle
from harness.cases.engines import Engines
from harness.cases.failure import Symptom
from harness.cases.trials import NoEngine, Outcome
from harness.core.trace import Trace
from harness.diagnose.search.investigate import USED_ENGINE_SHARE, Provoked, Search
from harness.diagnose.sources import Source
from harness.diagnose.summary import Summary, in_words, summarise
from harness.diagnose.with_probes import ProbeSubject
from harness.diagnose.with_tracer import TracerSubject
from harness.verdict.tracer import judge_trace

TRACER_PASSED = "The tracer passes, and it catches every known kind. The cause may lie in the model's own code."
NOT_REPEATABLE = "The failure did not come again on a fresh engine, so nothing was reduced and no need was tested."


@dataclass
class _Diagnoser:
    engines: Engines
    budget_s: float
    notes: list[str]
    tracer_passed: bool

    def with_tracer(self, subject: TracerSubject) -> Summary:
        try:
            provoked = subject.provoke(self.engines, USED_ENGINE_SHARE * self.budget_s)
        except NoEngine as error:
            return {"status": "error", "reason": str(error)}
        if isinstance(provoked, Trace):
            comparison = judge_trace(provoked)
            return {"status": comparison.status, "reason": comparison.reason}
        self.notes += subject.engine(subject.commands.whole_setup).notes
        reason = judge_trace(provoked.trace).reason if provoked.trace else ""
        facts = {"method": "tracer", "reference": "the tracer's oracle", "reason": reason}
        return self._search(subject, provoked, facts)

    def with_probes(self, find_probes: Callable[[Engines], ProbeSubject]) -> Summary:
        try:
            subject = find_probes(self.engines)
            provoked = subject.provoke(self.engines)
        except NoEngine as error:
            return {"status": "error", "reason": str(error)}
        bound = f"{subject.thresholds.bound_nats:.2g} nats"
        if isinstance(provoked, Outcome):
            if provoked.failed_request:
                return {"status": "error", "reason": provoked.failed_request}
            return {"status": "inconclusive", "reason": f"no request went wrong by over {bound}"}
        reason = f"logprobs differ from the reference's by over {bound}"
        facts = {"method": "probes", "reference": subject.reference.shell(), "reason": reason}
        return self._search(subject, provoked, facts)

    def _search(self, subject: TracerSubject | ProbeSubject, provoked: Provoked, facts: Summary) -> Summary:
        engines = self.engines
        facts = {"status": "regression"} | facts
        if provoked.first.symptom is Symptom.CRASH:  # A failed request is no wrong answer.
            facts |= {"status": "error", "reason": f"the engine crashes: {engines.last_cause()}"}
        search = Search(partial(subject.start, engines), provoked, self.budget_s, engines.say)
        diagnosis = search.diagnose(subject.commands.whole_setup)
        if not diagnosis.repeatable:
            self.notes.append(NOT_REPEATABLE)

        engines.say(f"Writing the bundle to {engines.bundle}")
        served = subject.command(diagnosis.setup)
        summary = facts | summarise(subject.commands, served, provoked, diagnosis) | {"notes": self.notes}
        if self.tracer_passed:
            summary["suspects"] = []
        write_bundle(engines.bundle, subject.case(diagnosis.setup, diagnosis.smallest), in_words(summary), summary)
        return summary | {"bundle": str(engines.bundle)}

    def follow(self, source: Source) -> Summary:
        if source.tracer:
            summary = self.with_tracer(source.tracer)
            self.tracer_passed = summary["status"] == "pass"
            if source.find_probes is None and self.tracer_passed:
                return {"status": "inconclusive", "reason": f"on a fresh engine the tracer passes: {summary['reason']}"}
            if source.find_probes is None or "bundle" in summary:
                return summary
            if not self.tracer_passed:
                self.notes.append(f"The tracer could not be used: {summary['reason']}")
                self.engines.say(self.notes[-1])
        if self.tracer_passed:
            self.notes.append(TRACER_PASSED)
            self.engines.say("The tracer passes, so going on with probes and questions")
        assert source.find_probes
        return self.with_probes(source.find_probes)


def run_diagnosis(source: Source, engines: Engines, budget_s: float, notes: tuple[str, ...] = ()) -> Summary:
    """Returns the diagnosis as one JSON object. It has the key `bundle` if one was written."""
    started = time.monotonic()
    summary = _Diagnoser(engines, budget_s, list(notes), source.tracer_passed).follow(source)
    if "bundle" not in summary:
        return summary
    return summary | {"launches": len(engines.logs), "seconds": round(time.monotonic() - started)}
