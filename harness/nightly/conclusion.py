"""From a judged run to the night's outcome, and to the files that carry it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from harness.core.cell import Result
from harness.nightly import notice
from harness.nightly.notice import Outcome
from harness.nightly.untested import lacks_its_machine, untested
from harness.report.unfinished import REPORT_FILES, remove_report, replace_report
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.util.files import read_text, write_atomic
from harness.util.text import count

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedCell, JudgedRun


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    reason: str

    @property
    def exit_code(self) -> int:
        return {"good": EXIT_OK, "regression": EXIT_REGRESSION}.get(self.outcome, EXIT_NO_VERDICT)


def _first(cells: Sequence["JudgedCell"]) -> str:
    return f"{cells[0].id}: {cells[0].verdict.reason}"


def _answered(result: Result) -> bool:
    return bool(result.evidence.samples or result.evidence.waves or (result.trace and result.trace.steps))


def _tracer_missed(canary: "JudgedCell") -> bool:
    return any(each.reference == "tracer" and each.status == "pass" for each in canary.verdict.comparisons)


def conclude(run: "JudgedRun") -> Conclusion:
    counted = [cell for cell in run.cells if not cell.excused and not lacks_its_machine(cell)]
    asked_questions = [cell for cell in run.cells if not cell.tracer_only]
    tracer_alarm = any("tracer" in cell.verdict.detectors and cell.verdict.status == "regression" for cell in counted)
    if not tracer_alarm and not any(_answered(cell.result) for cell in asked_questions or run.cells):
        # Every cell that passed before now "crashes", as it would on a full disk or a GPU that another job holds.
        return Conclusion("infrastructure", f"No engine answered, the baseline included: {run.cells[0].result.reason}")
    if cells := [cell for cell in counted if cell.verdict.status == "regression"]:
        return Conclusion("regression", f"{count(len(cells), 'cell')} regressed. {_first(cells)}")
    if cells := [cell for cell in counted if cell.verdict.status == "error"]:
        return Conclusion("infrastructure", f"{count(len(cells), 'cell')} could not be measured. {_first(cells)}")
    if gap := untested(run):
        return Conclusion("infrastructure", gap)
    if cells := [cell for cell in counted if cell.verdict.status == "inconclusive"]:
        reason = f"Too little evidence in {count(len(cells), 'cell')}. {_first(cells)}"
        if any(cell.canary for cell in cells):
            reason = f"The canary was not caught. {reason}"
        return Conclusion("undecided", reason)
    if not any(cell.canary and cell.excused for cell in run.cells):
        return Conclusion("undecided", "No canary was caught.")
    if any(cell.canary and _tracer_missed(cell) for cell in run.cells):
        return Conclusion("undecided", "The canary passed its tracer, so the tracers' passes prove little.")
    if run.exit_code != EXIT_OK:
        return Conclusion("undecided", "No healthy cell was measured against a baseline.")
    reason = "No regression, and the canary was caught."
    if recovered := sum(cell.recovered for cell in run.cells):
        reason += f" A known failure passes again in {count(recovered, 'cell')}."
    return Conclusion("good", reason)


def clear(folder: Path) -> None:
    """Removes the night's report, its history page, and the sweep's own report, which is named by its date."""
    remove_report(folder)
    shutil.rmtree(folder / "history", ignore_errors=True)
    for sweep_report in folder.glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]*/"):
        shutil.rmtree(sweep_report, ignore_errors=True)


def _add_junit_error(path: Path, conclusion: Conclusion) -> None:
    root = ElementTree.fromstring(path.read_bytes())
    suite = root[0]
    suite.append(notice.junit_error(conclusion.outcome, conclusion.reason))
    for element in (root, suite):
        for counter in ("tests", "errors"):
            element.set(counter, str(int(element.attrib[counter]) + 1))
    write_atomic(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def write_night(run: "JudgedRun", conclusion: Conclusion, facts: dict[str, object], folder: Path) -> None:
    """The run's report, with the night's outcome on top."""
    from harness.report.write import write_report

    staged = folder / run.name
    overruled = conclusion.exit_code != run.exit_code  # Such as a green sweep without a caught canary.
    if overruled:
        run = replace(run, notes=(f"{notice.TITLES[conclusion.outcome]}. {conclusion.reason}", *run.notes))
    write_report(run, staged)
    summary = notice.heading(conclusion.outcome, conclusion.reason) + read_text(staged / "summary.md")
    write_atomic(staged / "summary.md", summary)
    status = notice.read_status(staged)
    status["night"] = {"outcome": conclusion.outcome, "reason": conclusion.reason, "published": False} | facts
    if overruled:
        status["status"] = "error" if conclusion.outcome == "infrastructure" else "inconclusive"
        status["exit_code"] = conclusion.exit_code
        status["headline"] = conclusion.reason
        _add_junit_error(staged / "junit.xml", conclusion)
    notice.write_status(staged, status)
    replace_report(folder, {name: (staged / name).read_bytes() for name in REPORT_FILES})
    shutil.rmtree(staged)
