"""A run's four answers: is anything broken, where, how sure, and what to run next."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from harness.analysis.judged_run import JudgedRun
from harness.report.axes import separating
from harness.report.entry import WORST_FIRST, CellView, entries_of, worst_first
from harness.report.family import CellGroup, families_of
from harness.report.policies import PolicyTable, policy_tables
from harness.util.errors import EXIT_OK, EXIT_REGRESSION
from harness.util.text import count, points

FALSE_ALARM_BASIS = (
    "That is proven for accuracy, whose tests are exact. The rest assume a Gumbel tail (peak), t tests (shift, speed), "
    "and answers that part at a like rate with and without logprobs (text). docs/verdicts.md says what was measured."
)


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
        return worst_first([entry for entry in self.entries if entry.standing in standings])

    @property
    def troubled(self) -> list[CellView]:
        return self.having("regression", "error", "inconclusive")

    @property
    def datasets(self) -> str:
        return ", ".join(dict.fromkeys(entry.judged.exam.dataset for entry in self.entries))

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
        return "No verdict: no cell was measured against a baseline"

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
        faulty = [entry.judged for entry in self.entries if entry.fault_mark]
        names = ", ".join(dict.fromkeys(judged.cell.fault for judged in faulty))
        return f"Injected fault in {count(len(faulty), 'cell')}: {names}. {self._canaries}".rstrip() if faulty else ""

    @property
    def _canaries(self) -> str:
        caught = [cell.excused for cell in self.run.cells if cell.canary]
        if any(cell.canary and cell.verdict.status == "error" for cell in self.run.cells):
            return "The canary could not run."
        if len(caught) < 2:
            return "".join(f"The canary was {'caught' if found else 'NOT caught'}." for found in caught)
        if all(caught):
            return f"All {len(caught)} canaries were caught."
        return f"Canaries NOT caught: {caught.count(False)} of {len(caught)}."

    @cached_property
    def notes(self) -> list[str]:
        """The run's own, after one for each listed failure. Those that pass again come first."""
        cells = sorted(self.run.cells, key=lambda cell: not cell.recovered)
        listed = Counter((c.known_failure, c.recovered) for c in cells if c.excused or c.recovered)
        notes = []
        for (known, recovered), number in listed.items():
            advice = ", so take it off the list" if recovered and (known, False) not in listed else ""
            state = f"{'passes again' if recovered else 'still fails'} in {count(number, 'cell')}{advice}"
            notes += [f"Known failure {state}: {known.reason} ({known.link})"] if known else []
        return [*notes, *self.run.notes, *self._timing_notes()]

    def _timing_notes(self) -> list[str]:
        disturbed = [entry for entry in self.entries if entry.timing == "disturbed"]
        if not disturbed:
            return []
        return [
            f"The timings of {count(len(disturbed), 'cell')} were disturbed, so they are neither judged nor ranked. "
            f"In {disturbed[0].id}, {disturbed[0].timing_reason}."
        ]

    @cached_property
    def where(self) -> str:
        """Which axis values separate the cells of the run's status from the passing ones."""
        failing = [entry.traits for entry in self.having(self.status) if not entry.judged.is_baseline]
        passing = [entry.traits for entry in self.having("pass")]
        if self.status == "pass" or not failing:
            return ""
        if not passing:
            return "No cell passed, so no axis value stands out."
        conditions = separating(failing, passing)
        if not conditions:
            return f"No short list of axis values separates the {self.status} cells from the passing ones."
        return f"Every {self.status} cell, and no passing one, has {'; or '.join(conditions)}."

    @cached_property
    def certainty(self) -> list[str]:
        sentences = [self._carried("regression", "Alarms raised"), self._carried("pass", "Passes carried")]
        if untested := sum(entry.accuracy_untested for entry in self.entries):
            margin = self.run.rules.margin_points
            sentences.append(
                f"Accuracy untested in {count(untested, 'passing cell')}: "
                f"the scores cannot rule out a drop of {margin:g} points."
            )
        sentences.append(self._sensitivity())
        if any(entry.comparisons for entry in self.entries):
            rate = self.run.rules.false_alarm_rate
            sentences.append(f"False alarms are budgeted at {100 * rate:g}% of healthy sweeps. {FALSE_ALARM_BASIS}")
        return [sentence for sentence in sentences if sentence]

    @property
    def uncovered(self) -> str:
        missed = Counter(name for entry in self.entries for name in entry.uncovered)
        return ", ".join(f"{name} ({count(cells, 'cell')})" for name, cells in missed.items())

    @property
    def next_command(self) -> str | None:
        if self.troubled:
            return self.troubled[0].diagnose or self.troubled[0].rerun
        return None

    @property
    def next_step(self) -> str:
        return {
            "regression": "Reduce the failure and name its likely cause.",
            "error": "Read the end of the cell's log, then run it again.",
            "inconclusive": "Deal with the cell's reason, then run it again."
            if self.troubled
            else "Sweep at least one supported cell beside the baseline.",
            "pass": self._after_a_pass,
        }[self.status]

    @property
    def _after_a_pass(self) -> str:
        if any(cell.recovered for cell in self.run.cells):
            return "Take what passes again off the list of known failures."
        known = any(cell.known_failure and cell.excused for cell in self.run.cells)
        return "Nothing new to fix." if known else "Nothing to fix."

    def _carried(self, standing: str, lead: str) -> str:
        used = Counter(name for entry in self.having(standing) for name in entry.judged.verdict.detectors)
        listed = ", ".join(f"{name} ({count(cells, 'cell')})" for name, cells in used.most_common())
        return f"{lead} by {listed}." if used else ""

    def _sensitivity(self) -> str:
        paired = [entry.paired for entry in self.entries if entry.paired]
        drops = sorted(score.detectable_drop for score in paired if score.detectable_drop is not None)
        if not drops:
            return "Smallest detectable drop: none, with so few right answers." if paired else ""
        span = " to ".join(dict.fromkeys((points(drops[0]), points(drops[-1]))))
        blind = len(paired) - len(drops)
        rest = f"; none in {count(blind, 'cell')}" if blind else ""
        return f"Smallest detectable drop: {span} points{rest}."
