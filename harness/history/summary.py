"""Writes history for a terminal, and as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.history.changes import changes_between
from harness.history.events import History, HistoryEvent, event_facts
from harness.history.findings import METRICS, TRACER_ERROR, Shift
from harness.history.runs import Run
from harness.history.series import Series
from harness.report.cells import cell_anchor
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.util.text import count, printable

FORMAT_VERSION = 1
STATUSES = {EXIT_OK: "pass", EXIT_REGRESSION: "regression", EXIT_NO_VERDICT: "inconclusive"}
MAX_EVENTS = 5
MAX_CELLS = 6


def _evidence(step: Shift, reports: Mapping[Run, str]) -> str | None:
    """Returns the address of the cell in the report of the step's first run."""
    point = step.first_point
    return f"{reports[point.run]}#{cell_anchor(point.entry.id)}" if point.run in reports else None


def summary_text(history: History, reports: Mapping[Run, str]) -> str:
    """Puts the worst last, where a terminal leaves it in view. `reports` has the runs' addresses."""
    lines = [history.scope]
    if (hidden := len(history.events) - MAX_EVENTS) > 0:
        lines.append(f"The page has {count(hidden, 'more event')}.")
    for event in reversed(history.events[:MAX_EVENTS]):
        lines += ["", *_event_lines(event, reports)]
    lines += ["", *(f"Note: {note}" for note in history.notes)]
    lines += [f"No verdict: {reason}." for reason in history.no_verdict[1:]]
    lines.append(f"{history.headline}.")
    return "\n".join(printable(line.replace("\n", " ")) for line in lines)


def _event_lines(event: HistoryEvent, reports: Mapping[Run, str]) -> Iterator[str]:
    yield event.title
    for series, steps in list(event.by_series.items())[:MAX_CELLS]:
        yield f"  {series.full_name}"
        yield f"    {'; '.join(step.movement for step in steps)}"
    if len(event.by_series) > MAX_CELLS:
        yield f"  and {count(len(event.by_series) - MAX_CELLS, 'more cell')}"
    facts = event_facts(event)
    if evidence := _evidence(event.steps[0], reports):
        facts["Evidence"] = [evidence]
    for name, values in facts.items():
        yield f"  {name + ':':<18}{'; '.join(values)}"
    if event.state not in ("recovered", "improvement"):
        yield from (f"  {'Next:':<18}{command}" for command in event.commands)


def summary_json(history: History, reports: Mapping[Run, str]) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "status": STATUSES[history.exit_code],
        "exit_code": history.exit_code,
        "headline": history.headline,
        "notes": history.notes,
        "no_verdict": history.no_verdict,
        "runs": [_run(run) for run in history.runs],
        "skipped": history.skipped,
        "series": [_series(series) for series in history.series],
        "steps": [_step(step, event, reports) for event in history.events for step in event.steps],
    }


def _run(run: Run) -> dict[str, Any]:
    place = {"path": str(run.folder.path), "index": run.folder.index}
    return {"name": run.manifest.name, **place, "started_at": run.manifest.started_at, "pruned": run.pruned}


def _identity(series: Series) -> dict[str, str]:
    return {"model": series.model, "cell": series.name, "hardware": series.hardware}


def _series(series: Series) -> dict[str, Any]:
    last = series.points[-1].figures
    latest = {"status": last.status} | {metric.key: getattr(last, metric.key) for metric in METRICS}
    if last.tracer_times_bound is not None:
        latest[TRACER_ERROR.key] = last.tracer_times_bound
    last_run_at = series.points[-1].run.manifest.started_at
    return _identity(series) | {"points": len(series.points), "last": latest, "last_run_at": last_run_at}


def _step(step: Shift, event: HistoryEvent, reports: Mapping[Run, str]) -> dict[str, Any]:
    statuses = (step.last_point.figures.status, step.first_point.figures.status)
    before, after = (step.before, step.after) if step.metric else statuses
    changes = changes_between(step.last_point, step.first_point)
    return _identity(step.series) | {
        "cell_id": step.first_point.entry.id,
        "metric": step.metric.key if step.metric else "status",
        "state": step.state,
        "before": before,
        "after": after,
        "run_before": _run(event.last_run),
        "first_run": _run(event.first_run),
        "recovered_in": step.recovered_point and _run(step.recovered_point.run),
        "changes": [{"what": each.what, "before": each.before, "after": each.after} for each in changes],
        "next": event.commands,
        "evidence": _evidence(step, reports),
    }
