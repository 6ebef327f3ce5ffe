"""Finds the outcome of a judged night, and writes the files that carry it."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from harness.core.cell import Result
from harness.engine.build import find_build
from harness.engine.refusals import machine_lack
from harness.nightly import notice
from harness.nightly.notice import Outcome
from harness.report.unfinished import REPORT_FILES, read_status, remove_report, replace_report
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


def _lacks_its_machine(judged: "JudgedCell") -> bool:
    """Says whether a package or a GPU is missing, which is no regression of the cell."""
    if judged.result.state != "unsupported":
        return False
    cell = judged.cell
    return machine_lack(cell, find_build(cell.python, cell.env.get("PYTHONPATH"))) is not None


def conclude(run: "JudgedRun") -> Conclusion:
    counted: dict[str, list[JudgedCell]] = defaultdict(list)
    for cell in run.cells:
        if not _lacks_its_machine(cell):
            counted["excused" if cell.excused else cell.verdict.status].append(cell)
        elif not cell.known_failure:
            counted["lacking"].append(cell)

    evaluated = [cell for cell in run.cells if cell.checks.evaluation]
    tracer_alarm = any("tracer" in cell.verdict.detectors for cell in counted["regression"])
    if not tracer_alarm and not any(_answered(cell.result) for cell in evaluated or run.cells):
        # On a full disk or a busy GPU, every cell that passed before would seem to regress.
        return Conclusion("infrastructure", f"No engine answered, the baseline included: {run.cells[0].result.reason}")
    if cells := counted["regression"]:
        return Conclusion("regression", f"{count(len(cells), 'cell')} regressed. {_first(cells)}")
    if cells := counted["error"]:
        return Conclusion("infrastructure", f"{count(len(cells), 'cell')} could not be measured. {_first(cells)}")
    if cells := counted["lacking"]:
        return Conclusion("infrastructure", f"{cells[0].id} cannot run on this machine: {cells[0].result.reason}")
    if run.untested:
        return Conclusion("infrastructure", run.untested[0])
    if cells := counted["inconclusive"]:
        reason = f"Too little evidence in {count(len(cells), 'cell')}. {_first(cells)}"
        if any(cell.canary for cell in cells):
            reason = f"The canary was not caught. {reason}"
        return Conclusion("undecided", reason)
    if not any(cell.canary for cell in counted["excused"]):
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
    """Removes the night's report, its history page, and the sweep's own dated report."""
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
    """Writes the run's report, with the night's outcome on top."""
    from harness.report.templating import with_history_link
    from harness.report.write import write_report

    staged = folder / run.name
    overruled = conclusion.exit_code != run.exit_code  # A sweep may be green without its canary.
    if overruled:
        run = replace(run, notes=(f"{notice.TITLES[conclusion.outcome]}. {conclusion.reason}", *run.notes))
    write_report(run, staged)
    summary = notice.heading(conclusion.outcome, conclusion.reason) + read_text(staged / "summary.md")
    write_atomic(staged / "summary.md", summary)
    status = read_status(staged)
    status["night"] = {"outcome": conclusion.outcome, "reason": conclusion.reason, "published": False} | facts
    if overruled:
        status["status"] = "error" if conclusion.outcome == "infrastructure" else "inconclusive"
        status["exit_code"] = conclusion.exit_code
        status["headline"] = conclusion.reason
        _add_junit_error(staged / "junit.xml", conclusion)
    notice.write_status(staged, status)
    files = {name: (staged / name).read_bytes() for name in REPORT_FILES}
    if (folder / "history" / "index.html").exists():
        files["index.html"] = with_history_link(files["index.html"], "history/index.html")
    replace_report(folder, files)
    shutil.rmtree(staged)
