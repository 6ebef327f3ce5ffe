"""Gathers steps by the run in which they began, and gives the verdict on the whole history."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from harness.analysis.proofs import untested_in_run
from harness.core.cell import Result
from harness.history.changes import changes_between
from harness.history.findings import Shift, State, steps_of
from harness.history.runs import Loaded, Run
from harness.history.series import Point, Series, name_of, series_of
from harness.report.next_step import key_of, measure_command
from harness.store.run import RunFolder
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.util.text import count, one_line, shell

STATES: tuple[State, ...] = get_args(State)
TITLES: dict[State, str] = {
    "standing": "Still bad",
    "not rerun": "Bad when last run, but not in the latest run",
    "known failure": "Known failure",
    "unconfirmed": "Worse in one run only, so not yet confirmed",
    "recovered": "Recovered",
    "improvement": "Improved",
}
RUN_KEYS = ("against", "anchor", "runs_dir", "reports_dir")


@dataclass(frozen=True, eq=False)
class HistoryEvent:
    """Holds steps that share their runs and state: an upgrade that breaks thirty cells is one event."""

    state: State
    last_run: Run
    first_run: Run
    steps: tuple[Shift, ...]

    @cached_property
    def by_series(self) -> dict[Series, list[Shift]]:
        by_series = defaultdict(list)
        for step in self.steps:
            by_series[step.series].append(step)
        return dict(by_series)

    @property
    def title(self) -> str:
        what = dict.fromkeys(step.metric.title if step.metric else "status" for step in self.steps)
        return f"{TITLES[self.state]}: {', '.join(what)} in {count(len(self.by_series), 'cell')}"

    @property
    def runs(self) -> list[Run]:
        """Lists the runs that its evidence is in: the two around it, then any in which it ended."""
        recoveries = {step.recovered_point.run for step in self.steps if step.recovered_point}
        return [self.last_run, self.first_run, *sorted(recoveries, key=lambda run: run.started)]

    @cached_property
    def commands(self) -> list[str]:
        """Lists the commands that the stored files allow. `compare` reads a folder's latest index."""
        step = self.steps[0]
        good = step.last_point
        bad = step.first_point
        commands = []
        if bad.entry.checks.evaluation and _can_be_compared(good) and _can_be_compared(bad):
            commands.append(shell(["kvharness", "compare", str(good.run.folder.path), str(bad.run.folder.path)]))
        for point in step.series.points[step.first : step.recovered]:
            if point.figures.status == "regression" and point.figures.diagnosable and point.directory.is_dir():
                commands.append(shell(["kvharness", "diagnose", str(point.directory)]))
                break
        overrides = [line for line in bad.entry.overrides if key_of(line) not in RUN_KEYS]
        return commands or [measure_command(overrides, bad.entry.checks.evaluation, "recheck")]


@dataclass(frozen=True)
class History:
    runs: tuple[Run, ...]
    skipped: tuple[str, ...]
    series: list[Series]
    events: list[HistoryEvent]  # By state, and the newest first within one.
    exit_code: int
    headline: str
    no_verdict: list[str]  # The reasons for exit code 3. The headline gives the first.
    notes: list[str]  # What a history without steps must not be taken to cover.

    @property
    def scope(self) -> str:
        span = f"{self.runs[0].started:%Y-%m-%d} to {self.runs[-1].started:%Y-%m-%d}"
        runs = count(len(self.runs), "run")
        return f"{runs} from {span}, {len(self.series)} series. Latest: {self.runs[-1].label}."


def _can_be_compared(point: Point) -> bool:
    return point.run.folder == RunFolder(point.run.folder.path) and point.directory.is_dir()


def event_facts(event: HistoryEvent) -> dict[str, list[str]]:
    """Says when an event began and what changed then, under a heading for each fact."""
    first, last = "First bad run", "Last good run"
    if event.state == "improvement":
        first, last = "First better run", "Run before"
    facts = {first: [event.first_run.label], last: [event.last_run.label]}
    facts["What changed"] = _changes(event) or ["nothing that the runs record"]
    facts["Hardware"] = [event.steps[0].series.hardware]
    if gaps := max(step.first - step.last - 1 for step in event.steps):
        facts["Between them"] = [f"{count(gaps, 'run')} without a result, where it may have begun"]
    if event.steps[0].metric is None and (reason := event.steps[0].first_point.figures.reason):
        facts["Verdict"] = [reason]
    if recoveries := event.runs[2:]:
        facts["Well again"] = [recoveries[-1].label]
    if pruned := [run.manifest.name for run in event.runs if run.pruned]:
        facts["Pruned"] = [f"The answers and logs of {', '.join(pruned)} have been deleted."]
    return facts


def _changes(event: HistoryEvent) -> list[str]:
    tally: Counter[str] = Counter()
    for steps in event.by_series.values():
        tally.update(map(str, changes_between(steps[0].last_point, steps[0].first_point)))
    cells = len(event.by_series)
    changes = []
    for change, changed_cells in tally.most_common():
        share = "" if changed_cells == cells else f" ({changed_cells} of {cells} cells)"
        changes.append(change + share)
    return changes


def history_of(loaded: Loaded) -> History:
    series = series_of(loaded.runs)
    events = _events(series)
    counted = [one for one in series if one.current is not None and not one.points[-1].figures.excused]
    standing = [event for event in events if event.state == "standing"]
    left_behind = _series_in(event for event in events if event.state == "not rerun")
    no_verdict = []
    exit_code = EXIT_REGRESSION
    if standing:
        since = min(event.first_run.started for event in standing)
        cells = count(len(_series_in(standing)), "cell")
        headline = f"{cells} got worse and did not recover, starting on {since:%Y-%m-%d}"
    elif always_broken := list(filter(_never_passed, counted)):
        headline = f"A regression from the first run on stands in {count(len(always_broken), 'cell')}"
    elif no_verdict := _reasons_for_no_verdict(loaded, counted):
        exit_code = EXIT_NO_VERDICT
        headline = f"No verdict: {one_line(no_verdict[0], 400)}"
    else:
        exit_code = EXIT_OK
        headline = "No bad step stands in the latest run"
        if left_behind:
            headline += f", but it lacks {count(len(left_behind), 'cell')} that had one"
        elif all(len(one.points) < 2 for one in series):
            headline = "No cell has been measured twice yet"
    notes = _notes(loaded, series)
    return History(loaded.runs, loaded.skipped, series, events, exit_code, headline, no_verdict, notes)


def _events(series: Sequence[Series]) -> list[HistoryEvent]:
    groups = defaultdict(list)
    for one in series:
        for step in steps_of(one):
            groups[step.state, step.last_point.run, step.first_point.run, one.hardware].append(step)
    events = []
    for (state, last_run, first_run, _), steps in groups.items():
        status_first = sorted(steps, key=lambda step: step.metric is not None)
        events.append(HistoryEvent(state, last_run, first_run, tuple(status_first)))
    events.sort(key=lambda event: (event.first_run.started, len(event.steps)), reverse=True)
    return sorted(events, key=lambda event: STATES.index(event.state))


def _series_in(events: Iterable[HistoryEvent]) -> set[Series]:
    return set().union(*(event.by_series for event in events))


def _never_passed(series: Series) -> bool:
    """Says whether a cell was broken from its first run, and so has no step to show for it."""
    return "regression" in series.statuses and not {"pass", "inconclusive"} & set(series.statuses)


def _reasons_for_no_verdict(loaded: Loaded, counted: Sequence[Series]) -> list[str]:
    reasons = [f"the newest run may be one that cannot be read ({why})" for why in loaded.skipped_newest]
    latest = loaded.runs[-1]
    statuses = Counter(figures.status for figures in latest.figures.values() if not figures.excused)
    if statuses["error"]:
        reasons.append(f"the latest run could not measure {count(statuses['error'], 'cell')}")
    if statuses["inconclusive"]:
        reasons.append(f"the latest run is inconclusive in {count(statuses['inconclusive'], 'cell')}")
    if unproven := [one.full_name for one in counted if "pass" not in one.statuses]:
        reasons.append(f"no run has passed {_some(unproven)}")
    reasons += _never_ran(latest)
    swept = [figures for entry, figures in latest.cells() if not entry.is_baseline]
    if not reasons and not any(figures.status == "pass" or figures.excused for figures in swept):
        reasons.append("the latest run passed no cell other than a baseline")
    return reasons


def _never_ran(run: Run) -> tuple[str, ...]:
    """Says which backends or other values the run named and could not start, as its report does."""
    listed = [entry.cell for entry, figures in run.cells() if figures.excused]
    tried = []
    for entry, figures in run.cells():
        if not (entry.is_baseline or figures.excused):
            refused = figures.status == "unsupported"
            tried.append((entry.cell, Result("unsupported" if refused else "measured", figures.reason)))
    return untested_in_run(run.manifest.command, tried, listed)


def _notes(loaded: Loaded, series: Sequence[Series]) -> list[str]:
    notes = []
    if broken := [one.full_name for one in series if _never_passed(one)]:
        notes.append(f"A regression from the first run on, so without a step: {_some(broken)}.")
    for status, title in (("error", "No measurement"), ("inconclusive", "Inconclusive")):
        entries = [entry for entry, figures in loaded.runs[-1].cells() if figures.status == status]
        if names := [f"{entry.cell.model} {name_of(entry)}" for entry in entries]:
            notes.append(f"{title} in the latest run: {_some(names)}.")
    if loaded.skipped:
        notes.append(f"{count(len(loaded.skipped), 'run')} could not be read.")
    if loaded.skipped_newest:
        notes[-1] += " The newest run may be among them."
    return notes


def _some(names: Sequence[str], most: int = 3) -> str:
    if len(names) <= most:
        return "; ".join(names)
    return f"{'; '.join(names[:most])}; and {len(names) - most} more"
