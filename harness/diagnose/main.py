"""Runs a diagnosis, with the tracer and then with probes, and gives it as data and as text."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from harness.cases.case import write_bundle
from harness.cases.failure import Symptom, failure_in_words, requests_in_flight
from harness.cases.trials import NoEngine, Outcome
from harness.cases.verification import Engines
from harness.core.serve_command import ServeCommand
from harness.core.trace import Trace
from harness.diagnose.search.experiments import needs_in_words
from harness.diagnose.search.investigate import Diagnosis, Provoked, Search
from harness.diagnose.search.rank import SIGNS, UNSHOWN_SIGNS
from harness.diagnose.settings import Commands, is_on_cpu
from harness.diagnose.sources import Subjects
from harness.diagnose.with_probes import ProbeSubject
from harness.diagnose.with_tracer import TracerSubject
from harness.engine.build import hardware
from harness.plugin.settings import FAULT
from harness.util.text import clip_start, printable
from harness.verdict.tracer import judge_trace

FORMAT = 1
LABEL_WIDTH = 11
SHOWN_PROMPT_CHARS = 200

Summary = dict[str, Any]
Rows = list[tuple[str, str]]

USED_ENGINE_SHARE = 0.25  # Of the time for reducing.
TRACER_PASSED = "The tracer passes, and it catches every known kind. The cause may lie in the model's own code."
NOT_REPEATABLE = "The failure did not come again on a fresh engine, so nothing was reduced and no need was tested."


def summarise(commands: Commands, served: ServeCommand, provoked: Provoked, diagnosis: Diagnosis) -> Summary:
    """Returns the keys that a tracer's diagnosis and that of probes share. `served` is the smallest case's command."""
    smallest = diagnosis.smallest
    fault = provoked.trace and provoked.trace.fault
    observations = [phrase for name, phrase in SIGNS.items() if name in diagnosis.signs and name not in UNSHOWN_SIGNS]
    if fault and fault.conditions:
        observations.append(f"every wrong step had: {', '.join(fault.conditions)}")
    return {
        "format": FORMAT,
        "symptom": str(smallest.symptom),
        "injected_fault": served.env.get(FAULT),
        "command": served.shell(),
        "prefill_command": served.prefill and served.prefill.shell(),
        "settings": commands.described(diagnosis.setup),
        "needs": needs_in_words(diagnosis.experiments),
        "requests": len(smallest.requests),
        "minimal": diagnosis.minimal,
        "smallest": failure_in_words(smallest),
        "in_flight": requests_in_flight(provoked.first),
        "prompt": smallest.prompt,
        "expected": "".join(step.token for step in smallest.expected),
        "actual": "".join(step.token for step in smallest.actual),
        "expected_logprobs": smallest.expected[-1].top if smallest.expected else {},
        "actual_logprobs": smallest.actual[-1].top if smallest.actual else {},
        "fault": fault and asdict(fault),
        "experiments": list(map(asdict, diagnosis.experiments)),
        "observations": observations,
        "suspects": list(map(asdict, diagnosis.suspects)),
        "versions": {
            "vllm": smallest.geometry.vllm_version,
            "torch": smallest.geometry.torch_version,
            "kvharness": version("kvharness"),
            "hardware": hardware("cpu" if is_on_cpu(served) else "gpu"),
        },
    }


def _answer(summary: Summary, side: str) -> str:
    top = ", ".join(f"{token!r} {value:.3f}" for token, value in list(summary[f"{side}_logprobs"].items())[:3])
    return f"{summary[side]!r}  (last token's logprobs: {top or 'NaN'})"


def _labelled(rows: Rows) -> list[str]:
    return [f"{label + ':':<{LABEL_WIDTH}}{text}" for label, text in rows if text]


def in_words(summary: Summary) -> str:
    """Quotes what the model wrote, with its control characters escaped."""
    rows = [("Found", summary["reason"]), ("In flight", "; ".join(summary["in_flight"]))]
    rows.append(("Needs", ", and ".join(summary["needs"]) or "nothing that was tested"))
    for result in ("gone", "stays", "untested"):
        changes = [each["change"] for each in summary["experiments"] if each["failure"] == result]
        rows.append((result.capitalize(), "; ".join(changes)))
    rows.append(("Settings", ", ".join(summary["settings"]) or "none that differ from the baseline"))
    doubt = "" if summary["minimal"] else " (fewer may do)"
    rows.append(("Requests", f"{summary['requests']}{doubt}: {summary['smallest']}"))
    if summary["method"] == "probes" and summary["prompt"]:
        rows.append(("Prompt", repr(clip_start(summary["prompt"], SHOWN_PROMPT_CHARS))))
    if summary["expected_logprobs"]:
        rows += [("Expected", _answer(summary, "expected")), ("Actual", _answer(summary, "actual"))]
    rows.append(("Observed", "; ".join(summary["observations"])))

    lines = _labelled(rows)
    if summary["injected_fault"]:
        lines.insert(0, f"INJECTED FAULT: {summary['injected_fault']}")
    lines.append("Likely kinds of fault:" if summary["suspects"] else "No known kind of fault fits.")
    for number, suspect in enumerate(summary["suspects"], 1):
        lines.append(f"  {number}. {suspect['kind']}: {'; '.join(suspect['evidence'])}")

    rows = [("Note", note) for note in summary["notes"]]
    rows.append(("Versions", ", ".join(f"{name} {value}" for name, value in summary["versions"].items())))
    rows += [("Server", summary["command"]), ("Prefill", summary["prefill_command"])]
    return printable("\n".join(lines + _labelled(rows)))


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

    def follow(self, source: Subjects) -> Summary:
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


def run_diagnosis(source: Subjects, engines: Engines, budget_s: float, notes: tuple[str, ...] = ()) -> Summary:
    """Returns the diagnosis as one JSON object. It has the key `bundle` if one was written."""
    started = time.monotonic()
    summary = _Diagnoser(engines, budget_s, list(notes), source.tracer_passed).follow(source)
    if "bundle" not in summary:
        return summary
    return summary | {"launches": len(engines.logs), "seconds": round(time.monotonic() - started)}
