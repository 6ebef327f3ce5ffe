"""A run's four answers: is anything broken, where, how sure, and what to run next."""

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from harness.analysis.judged_run import JudgedRun
from harness.report.axes import separating
from harness.report.entry import PASSED_BY, TROUBLE, WORST_FIRST, CellView, entries_of, worst_first
from harness.report.family import CellGroup, families_of
from harness.report.policies import PolicyTable, policy_tables
from harness.report.remedy import SUPPORTED_CELL, Remedy, remedy_for
from harness.report.rerun import rerun_command
from harness.report.terms import definitions_for
from harness.util.errors import EXIT_OK, EXIT_REGRESSION
from harness.util.text import count, points

FALSE_ALARM_BASIS = (
    "That is proven for accuracy, whose tests are exact. The rest assume a Gumbel tail (peak), t tests (shift, speed), "
    "and answers that part at a like rate with and without logprobs (text). docs/verdicts.md says what was measured."
)


def as_overview(run: "JudgedRun | Overview") -> "Overview":
    return run if isinstance(run, Overview) else Overview(run)


@dataclass(frozen=True)
class Overview:
    run: JudgedRun

    @cached_property
    def entries(self) -> list[CellView]:
        return entries_of(self.run)

    @cached_property
    def families(self) -> list[CellGroup]:
        return families_of(self.entries)

    @cached_property
    def policy_tables(self) -> list[PolicyTable]:
        return policy_tables(self.families)

    @cached_property
    def counts(self) -> dict[str, int]:
        return {standing: len(self.having(standing)) for standing in WORST_FIRST}

    def having(self, *standings: str) -> list[CellView]:
        return worst_first([view for view in self.entries if view.standing in standings])

    @property
    def troubled(self) -> list[CellView]:
        return self.having(*TROUBLE)

    @property
    def tracers_only(self) -> bool:
        return all(cell.tracer_only for cell in self.run.cells)

    @property
    def datasets(self) -> str:
        return ", ".join(dict.fromkeys(view.judged.exam.dataset for view in self.entries))

    @property
    def status(self) -> str:
        undecided = "error" if self.counts["error"] else "inconclusive"
        return {EXIT_OK: "pass", EXIT_REGRESSION: "regression"}.get(self.run.exit_code, undecided)

    @property
    def headline(self) -> str:
        if self.status == "regression":
            return f"Regression in {count(self.counts['regression'], 'cell')}"
        if self.status == "pass":
            return f"No regression in {count(self.counts['pass'], 'measured cell')}"
        if self.troubled:
            return f"No verdict on {count(len(self.troubled), 'cell')}"
        if self.counts["expected"]:
            return "No verdict: the only cells measured were expected to fail"
        return f"No verdict: no cell was measured{'' if self.tracers_only else ' against a baseline'}"

    @cached_property
    def hardware(self) -> str:
        kinds = dict.fromkeys(cell.hardware or self.run.hardware for cell in self.run.cells)
        return "; ".join(kinds) or self.run.hardware

    @property
    def references(self) -> list[str]:
        places = {"against": self.run.against, "anchor": self.run.anchor}
        return [f"{key} {place}" for key, place in places.items() if place]

    @property
    def tally(self) -> str:
        return ", ".join(f"{number} {standing}" for standing, number in self.counts.items() if number)

    @property
    def fault_warning(self) -> str:
        faulty = [view.judged for view in self.entries if view.fault_mark]
        names = ", ".join(dict.fromkeys(judged.cell.fault for judged in faulty))
        return f"Injected fault in {count(len(faulty), 'cell')}: {names}. {self._canaries}".rstrip() if faulty else ""

    @property
    def _canaries(self) -> str:
        caught = [cell.excused for cell in self.run.cells if cell.canary]
        if any(cell.canary and cell.verdict.status == "error" for cell in self.run.cells):
            return "The canary could not run."
        if not caught:
            return ""
        if len(caught) == 1:
            return "The canary was caught." if caught[0] else "The canary was NOT caught."
        if all(caught):
            return f"All {len(caught)} canaries were caught."
        return f"Canaries NOT caught: {caught.count(False)} of {len(caught)}."

    @cached_property
    def notes(self) -> list[str]:
        """The run's own, after one for each listed failure. Those that pass again come first."""
        passing = Counter(cell.known_failure for cell in self.run.cells if cell.known_failure and cell.recovered)
        failing = Counter(cell.known_failure for cell in self.run.cells if cell.known_failure and cell.excused)
        notes = []
        for known, cells in passing.items():
            advice = "" if known in failing else ", so take it off the list"
            notes.append(f"Known failure passes again in {count(cells, 'cell')}{advice}: {known.reason} ({known.link})")
        for known, cells in failing.items():
            notes.append(f"Known failure still fails in {count(cells, 'cell')}: {known.reason} ({known.link})")
        return [*notes, *self._gate_notes(), *self.run.notes, *self._tracer_notes(), *self._timing_notes()]

    def _gate_notes(self) -> list[str]:
        gate = next((cell.gate for cell in self.run.cells), None)
        statuses = Counter(view.gate.status for view in self.entries if view.gate)
        if not gate or not statuses:
            return []
        tally = ", ".join(f"{cells} {status}" for status, cells in statuses.items())
        return [f"By vLLM's threshold in {gate.file}: {tally}. The exit code follows the paired verdicts alone."]

    def _tracer_notes(self) -> list[str]:
        notes = [note for view in self.entries if view.trace for note in view.trace.trace.notes]
        lacking = [view.judged.tracer for view in self.entries if view.scored and view.judged.tracer]
        reasons = Counter(tracer.reason for tracer in lacking if tracer.state == "unsupported")
        for reason, cells in reasons.items():
            notes.append(f"Probes took the tracer's place in {count(cells, 'cell')}: {reason}")
        return list(dict.fromkeys(notes))

    def _timing_notes(self) -> list[str]:
        disturbed = [view for view in self.entries if view.timing == "disturbed"]
        if not disturbed:
            return []
        return [
            f"The timings of {count(len(disturbed), 'cell')} were disturbed, so they are neither judged nor ranked. "
            f"In {disturbed[0].name}, {disturbed[0].timing_reason}."
        ]

    @property
    def _failing(self) -> list[CellView]:
        if self.status == "pass":
            return []
        return [view for view in self.having(self.status) if not view.judged.is_baseline]

    @cached_property
    def condition(self) -> str:
        """The axis values that separate the cells of the run's status from the passing ones. The filter reads it."""
        failing = [view.traits for view in self._failing]
        passing = [view.traits for view in self.having("pass")]
        return "; or ".join(separating(failing, passing))

    @cached_property
    def where(self) -> str:
        if not self._failing:
            return ""
        if not self.having("pass"):
            return "No cell passed, so no axis value stands out."
        if not self.condition:
            return f"No short list of axis values separates the {self.status} cells from the passing ones."
        return f"Every {self.status} cell, and no passing one, has {self.condition}."

    @cached_property
    def certainty(self) -> list[str]:
        sentences = [
            self._evidence("regression", "Alarms raised by", {}),
            self._evidence("pass", "Evidence for the passes:", PASSED_BY),
        ]
        if untested := sum(view.accuracy_untested for view in self.entries):
            margin = self.run.rules.margin_points
            sentences.append(
                f"Accuracy untested in {count(untested, 'passing cell')}: "
                f"the scores cannot rule out a drop of {margin:g} points."
            )
        if errors := [view.trace.times_bound for view in self.having("pass", "baseline") if view.trace]:
            sentences.append(f"A passing tracer's largest error was {max(errors):.0%} of the bound.")
        sentences.append(self._sensitivity())
        if any(view.comparisons for view in self.entries):
            rate = self.run.rules.false_alarm_rate
            sentences.append(f"False alarms are budgeted at {100 * rate:g}% of healthy sweeps. {FALSE_ALARM_BASIS}")
        return [sentence for sentence in sentences if sentence]

    @property
    def uncovered(self) -> str:
        """Conditions that were missed in equally many cells share one count."""
        missed = Counter(name for view in self.entries for name in view.uncovered)
        by_cells: dict[int, list[str]] = {}
        for name, cells in missed.items():
            by_cells.setdefault(cells, []).append(name)
        listed = "; ".join(f"{', '.join(names)} ({count(cells, 'cell')})" for cells, names in by_cells.items())
        unprobed = [view for view in self.entries if view.uncovered and not (view.evidence.conditions or view.trace)]
        return f"{listed}. No probe was sent to {count(len(unprobed), 'cell')}" if unprobed else listed

    @property
    def definitions(self) -> list[str]:
        """Of the terms that the terminal's summary and summary.md use."""
        texts = [
            self.fault_warning,
            self.where,
            self.uncovered,
            self.next_step,
            *self.references,
            *self.notes,
            *self.certainty,
        ]
        texts += [view.label for view in self.entries]
        texts += [view.reason for view in self.troubled]
        return definitions_for(" ".join(texts), "cell tracer" if self.tracers_only else "cell baseline")

    @cached_property
    def _remedy(self) -> Remedy:
        """For an inconclusive run."""
        return remedy_for(self.troubled[0], self.run) if self.troubled else SUPPORTED_CELL

    @cached_property
    def next_command(self) -> str | None:
        if self.status == "pass":
            return None
        if self.status != "inconclusive":
            return self.troubled[0].diagnose or self.troubled[0].rerun
        cells = self.troubled or self.having("baseline")
        if not cells:
            return None
        overrides = list(cells[0].judged.overrides)
        if cells[0].judged.canary or (len(self.troubled) > 1 and not self.having("pass")):
            with suppress(ValueError):  # No cell's verdict stands, so the whole sweep is run again.
                overrides = shlex.split(self.run.command)[2:]
        return rerun_command(self._remedy.applied_to(overrides), self.run.name)

    @property
    def next_step(self) -> str:
        if self.status == "regression":
            return "Reduce the failure and name its likely cause."
        if self.status == "error":
            return "Read the end of the cell's log, then run it again."
        if self.status == "inconclusive":
            return self._remedy.advice
        if any(cell.recovered for cell in self.run.cells):
            return "Take what passes again off the list of known failures."
        if any(cell.known_failure and cell.excused for cell in self.run.cells):
            return "Nothing new to fix."
        return "Nothing to fix."

    def _evidence(self, standing: str, lead: str, wording: dict[str, str]) -> str:
        used = Counter(name for view in self.having(standing) for name in view.judged.verdict.detectors)
        listed = ", ".join(f"{wording.get(name, name)} ({count(cells, 'cell')})" for name, cells in used.most_common())
        return f"{lead} {listed}." if used else ""

    def _sensitivity(self) -> str:
        paired = [view.paired for view in self.entries if view.paired]
        drops = sorted(score.detectable_drop for score in paired if score.detectable_drop is not None)
        if not drops:
            return "With so few right answers, even a total loss could go unnoticed in the score." if paired else ""
        span = " to ".join(dict.fromkeys((points(drops[0]), points(drops[-1]))))
        blind = len(paired) - len(drops)
        rest = f"; in {count(blind, 'cell')}, even a total loss could go unnoticed" if blind else ""
        return f"Smallest detectable drop in score: {span} points{rest}."
