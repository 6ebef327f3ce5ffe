"""Runs a diagnosis on real engines."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness.cases.tracer_bundle import write_tracer_bundle
from harness.core.settings import ProbeSettings
from harness.core.trace import Trace
from harness.diagnose.bundle import FORMAT, in_words, summarise, write_bundle
from harness.diagnose.case import Case, Engines
from harness.diagnose.changes import changed
from harness.diagnose.from_command import NoReference
from harness.diagnose.leads import Leads
from harness.diagnose.search.investigate import investigate
from harness.diagnose.search.tracer_investigate import investigate_tracer, plays_of
from harness.diagnose.search.tracer_trials import TracerLab
from harness.diagnose.search.trials import Lab, NoEngine
from harness.diagnose.tracer_case import TracerCase
from harness.diagnose.tracer_summary import summarise_tracer
from harness.engine import logs
from harness.engine.launchers import Launchers
from harness.plugin.settings import PLATFORM
from harness.util.files import write_atomic
from harness.verdict.divergence import Thresholds
from harness.verdict.records import Rules
from harness.verdict.tracer import judge_trace

# The largest pools that are cycled.
CPU_TOUR_TOKENS = ProbeSettings.max_tour_tokens
GPU_TOUR_TOKENS = 4_000_000
TRACER_PASSED = "The tracer passes, and it catches every known kind. The cause may lie in the model's own code."

Summary = dict[str, Any]


def _with_tracer(case: TracerCase, out: Path, engines: Engines, budget_s: float, notes: list[str]) -> Summary:
    try:
        lab = TracerLab(partial(case.start, engines), budget_s)
        diagnosis = investigate_tracer(lab, len(case.keys), case.seed, case.known, engines.say)
    except NoEngine as error:
        return {"status": "error", "reason": str(error)}
    if isinstance(diagnosis, Trace):
        comparison = judge_trace(diagnosis)
        return {"status": comparison.status, "reason": comparison.reason}

    engines.say(f"Writing the bundle to {out}")
    summary = summarise_tracer(case, diagnosis, logs.cause(logs.read_log(engines.logs[0])))
    summary["notes"] += notes
    smallest = diagnosis.smallest
    engine = case.engine(smallest.server.setup)
    attempts = [smallest.rounds] * plays_of(smallest.rounds)
    limits = smallest.server.limits
    write_tracer_bundle(out, engine.command, engine.spec, limits, attempts, in_words(summary), smallest.symptom)
    write_atomic(out / "diagnosis.json", json.dumps({"format": FORMAT} | summary, indent=1))
    return summary | {"bundle": str(out)}


def _with_probes(
    find_case: Callable[[Engines], Case], out: Path, engines: Engines, budget_s: float, notes: list[str]
) -> Summary:
    try:
        case = find_case(engines)
    except (NoEngine, NoReference) as error:
        return {"status": "error", "reason": str(error)}
    thresholds = Thresholds(case.answers, case.floor, Rules())
    lab = Lab(
        lambda setup: engines.start(case.command(setup)),
        lambda: engines.start(case.reference),
        thresholds,
        budget_s,
        lambda change: engines.start(changed(case.reference, change)),
    )
    engines.say(f"Reference: {case.reference.shell()}")
    cycle_tokens = CPU_TOUR_TOKENS if PLATFORM in case.suspect.env else GPU_TOUR_TOKENS
    diagnosis = investigate(lab, len(case.keys), case.probes, case.questions, cycle_tokens, engines.say)
    if diagnosis is None:
        if reason := engines.last_failure or lab.failed_request:
            return {"status": "error", "reason": reason}
        return {"status": "inconclusive", "reason": f"no request went wrong by over {thresholds.bound_nats:.2g} nats"}

    engines.say(f"Writing the bundle to {out}")
    summary = summarise(case, diagnosis, thresholds) | {"notes": notes}
    if TRACER_PASSED in notes:
        summary["suspects"] = []
    write_bundle(out, case, diagnosis, thresholds, summary)
    return summary | {"bundle": str(out)}


def _follow(leads: Leads, out: Path, engines: Engines, budget_s: float, notes: list[str]) -> Summary:
    summary: Summary = {"status": "pass"}
    if leads.tracer:
        summary = _with_tracer(leads.tracer, out, engines, budget_s, notes)
        if "bundle" in summary:
            return summary
    if leads.find_case is None:
        if summary["status"] == "pass":
            return {"status": "inconclusive", "reason": f"on a fresh engine the tracer passes: {summary['reason']}"}
        return summary

    if leads.tracer_passed or (leads.tracer and summary["status"] == "pass"):
        notes = [*notes, TRACER_PASSED]
        engines.say("The tracer passes, so going on with probes and questions")
    elif leads.tracer:
        notes = [*notes, f"The tracer could not be used: {summary['reason']}"]
        engines.say(notes[-1])
    return _with_probes(leads.find_case, out, engines, budget_s, notes)


def follow_leads(
    leads: Leads,
    out: Path,
    launchers: Launchers,
    budget_s: float,
    say: Callable[[str], None],
    notes: tuple[str, ...] = (),
) -> Summary:
    """The diagnosis as one JSON object. It has the key `bundle` if there is one in `out`.

    `say` is told each stage as it starts.
    """
    started = time.monotonic()
    engines = Engines(launchers, out / "logs", say)
    summary = _follow(leads, out, engines, budget_s, list(notes))
    if "bundle" not in summary:
        return summary
    return summary | {"launches": len(engines.logs), "seconds": round(time.monotonic() - started)}


def diagnose(
    find_case: Callable[[Engines], Case], out: Path, launchers: Launchers, budget_s: float, say: Callable[[str], None]
) -> Summary:
    """As `follow_leads`, with probes and questions only."""
    return follow_leads(Leads(None, find_case), out, launchers, budget_s, say)
