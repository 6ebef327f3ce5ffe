"""Steps gathered by the run in which they began: one upgrade that breaks thirty cells is one event."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from harness.core.settings import TRACER
from harness.history.findings import Shift, State, never_passed, steps_of
from harness.history.runs import Loaded, Run
from harness.history.series import Point, Series, name_of, series_of
from harness.store.records import Entry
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
RUN_KEYS = ("name=", "against=", "anchor=", "runs_dir=", "reports_dir=", "remeasure=")


@dataclass(frozen=True, eq=False)
class Event:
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
    def facts(self) -> dict[str, str]:
        improved = self.state == "improvement"
        facts = {
            "First better run" if improved else "First bad run": self.first_run.label,
            "Run before" if improved else "Last good run": self.last_run.label,
            "What changed": "; ".join(self.changes) or "nothing that the runs record",
            "Hardware": self.steps[0].series.hardware,
        }
        if gaps := max(step.first - step.last - 1 for step in self.steps):
            facts["Between them"] = f"{count(gaps, 'run')} without a result, where it may have begun"
        reasons = [step.first_point.figures.reason for step in self.steps if step.metric is None]
        if reasons and reasons[0]:
            facts["Verdict"] = reasons[0]
        if self.recovery:
            facts["Well again"] = self.recovery.label
        if pruned := [run.manifest.name for run in self.runs if run.pruned]:
            facts["Pruned"] = f"The answers and logs of {', '.join(pruned)} have been deleted."
        return facts

    @property
    def recovery(self) -> Run | None:
        """The run in which the last of its cells was well again."""
        runs = [step.recovered_point.run for step in self.steps if step.recovered_point]
        return max(runs, key=lambda run: run.started, default=None)

    @property
    def runs(self) -> list[Run]:
        """Those that its evidence is in, oldest first."""
        recoveries = {step.recovered_point.run for step in self.steps if step.recovered_point}
        return list(dict.fromkeys([self.last_run, self.first_run, *sorted(recoveries, key=lambda run: run.started)]))

    @cached_property
    def changes(self) -> list[str]:
        cells = len(self.by_series)
        tally = Counter(str(change) for steps in self.by_series.values() for change in steps[0].changes)
        return [f"{change}{'' if n == cells else f' ({n} of {cells} cells)'}" for change, n in tally.most_common()]

    @cached_property
    def commands(self) -> list[str]:
        """Only those that the stored files allow: `compare` reads a folder's latest index, and needs its cells."""
        step = self.steps[0]
        good = step.last_point
        bad = step.first_point
        commands = []
        is_latest_index = all(point.run.folder == RunFolder(point.run.folder.path) for point in (good, bad))
        if is_latest_index and _is_on_disk(good) and _is_on_disk(bad) and not bad.entry.tracer_only:
            commands.append(["compare", str(good.run.folder.path), str(bad.run.folder.path)])
        for point in step.series.points[step.first : step.recovered]:
            if point.figures.status == "regression" and _is_on_disk(point):
                commands.append(["diagnose", str(point.run.folder.cell(point.entry.id).path)])
                break
        if not commands:
            commands.append(_measure_again(bad.entry))
        return [shell(["kvharness", *words]) for words in commands]


def _measure_again(entry: Entry) -> list[str]:
    overrides = [word for word in entry.overrides if not word.startswith(RUN_KEYS) and word != f"dataset={TRACER}"]
    if entry.tracer_only:
        return ["verify", *overrides, "name=recheck"]
    return ["sweep", *overrides, "name=recheck", "remeasure=true"]


def _is_on_disk(point: Point) -> bool:
    return point.run.folder.cell(point.entry.id).path.is_dir()


@dataclass(frozen=True)
class History:
    """`events` are ordered by state, and the newest first within one."""

    runs: tuple[Run, ...]
    skipped: tuple[str, ...]
    series: tuple[Series, ...]
    events: tuple[Event, ...]
    skipped_newest: tuple[str, ...] = ()

    def having(self, *states: State) -> list[Event]:
        return [event for event in self.events if event.state in states]

    @cached_property
    def _counted(self) -> list[Series]:
        """The series of the latest run, other than known failures."""
        return [
            series for series in self.series if series.current is not None and not series.points[-1].figures.excused
        ]

    def _now(self, status: str) -> list[str]:
        """Names the cells that have this status in the latest run, even those that no run has measured."""
        latest = self.runs[-1]
        names = []
        for entry in latest.manifest.entries:
            figures = latest.figures.get(entry.id)
            if figures and figures.status == status:
                names.append(f"{entry.cell.model} {name_of(entry)}")
        return names

    @cached_property
    def always_broken(self) -> list[Series]:
        """Regressions from their first run on, which have no step to show for it."""
        return [series for series in self._counted if never_passed(series)]

    @cached_property
    def no_verdict(self) -> list[str]:
        """Lists the reasons for exit code 3. A regression is a verdict, so beside one there are none."""
        if self.having("standing") or self.always_broken:
            return []
        reasons = [f"the newest run may be one that cannot be read ({reason})" for reason in self.skipped_newest]
        latest = self.runs[-1]
        statuses = Counter(figures.status for figures in latest.figures.values() if not figures.excused)
        if statuses["error"]:
            reasons.append(f"the latest run could not measure {count(statuses['error'], 'cell')}")
        if statuses["inconclusive"]:
            reasons.append(f"the latest run is inconclusive in {count(statuses['inconclusive'], 'cell')}")
        if unproven := [series for series in self._counted if not _has_passed(series)]:
            reasons.append(f"no run has passed {_some(_names(unproven))}")
        if not reasons and not _tests_a_cell(latest):
            reasons.append("the latest run passed no cell other than a baseline")
        return reasons

    @property
    def further_reasons(self) -> list[str]:
        """Those of `no_verdict` that the headline does not give."""
        return self.no_verdict[1:]

    @property
    def exit_code(self) -> int:
        if self.having("standing") or self.always_broken:
            return EXIT_REGRESSION
        return EXIT_NO_VERDICT if self.no_verdict else EXIT_OK

    @property
    def headline(self) -> str:
        if standing := self.having("standing"):
            cells = len({series for event in standing for series in event.by_series})
            since = min(event.first_run.started for event in standing)
            return f"{count(cells, 'cell')} got worse and did not recover, starting on {since:%Y-%m-%d}"
        if self.always_broken:
            return f"A regression from the first run on stands in {count(len(self.always_broken), 'cell')}"
        if self.no_verdict:
            return f"No verdict: {one_line(self.no_verdict[0], 400)}"
        if left := {series for event in self.having("not rerun") for series in event.by_series}:
            return f"No bad step stands in the latest run, but it lacks {count(len(left), 'cell')} that had one"
        if all(len(series.points) < 2 for series in self.series):
            return "No cell has been measured twice yet"
        return "No bad step stands in the latest run"

    @property
    def scope(self) -> str:
        span = f"{self.runs[0].started:%Y-%m-%d} to {self.runs[-1].started:%Y-%m-%d}"
        return f"{count(len(self.runs), 'run')} from {span}, {len(self.series)} series. Latest: {self.runs[-1].label}."

    @property
    def notes(self) -> list[str]:
        """What a history without steps must not be taken to cover."""
        kinds = {
            "A regression from the first run on, so without a step": _names(filter(never_passed, self.series)),
            "No measurement in the latest run": self._now("error"),
            "Inconclusive in the latest run": self._now("inconclusive"),
        }
        notes = [f"{title}: {_some(series)}." for title, series in kinds.items() if series]
        if self.skipped:
            notes.append(f"{count(len(self.skipped), 'run')} could not be read.")
        if self.skipped_newest:
            notes[-1] += " The newest run may be among them."
        return notes


def _has_passed(series: Series) -> bool:
    return any(point.figures.status == "pass" for point in series.points)


def _tests_a_cell(run: Run) -> bool:
    for entry in run.manifest.entries:
        figures = run.figures.get(entry.id)
        if not entry.is_baseline and figures and (figures.status == "pass" or figures.excused):
            return True
    return False


def _names(series: Iterable[Series]) -> list[str]:
    return [f"{one.model} {one.name}" for one in series]


def _some(names: Sequence[str], most: int = 3) -> str:
    listed = "; ".join(names[:most])
    return listed + (f"; and {len(names) - most} more" if len(names) > most else "")


def history_of(loaded: Loaded) -> History:
    series = series_of(loaded.runs)
    groups = defaultdict(list)
    for one in series:
        for step in steps_of(one):
            groups[step.state, step.last_point.run, step.first_point.run, one.hardware].append(step)
    events = []
    for (state, last_run, first_run, _), steps in groups.items():
        status_first = sorted(steps, key=lambda step: step.metric is not None)
        events.append(Event(state, last_run, first_run, tuple(status_first)))
    events.sort(key=lambda event: (STATES.index(event.state), -event.first_run.started.timestamp(), -len(event.steps)))
    return History(loaded.runs, loaded.skipped, tuple(series), tuple(events), loaded.skipped_newest)
