"""What vLLM's own test would say of a cell. It is shown beside the cell's verdict, and is no part of it."""

from dataclasses import dataclass
from typing import Literal

from harness.analysis.judged_run import JudgedCell
from harness.analysis.scores import short_name
from harness.core.gate import Gate
from harness.util.text import percent


@dataclass(frozen=True)
class GateVerdict:
    status: Literal["pass", "fail", "no verdict"]
    reason: str


def _why_not_comparable(gate: Gate, cell: JudgedCell) -> str | None:
    answers = cell.totals.answers
    if cell.cell.model != gate.model:
        return f"it is for {gate.model}"
    if gate.departures:
        return f"{', '.join(gate.departures)} not as in the file"
    if cell.missing or answers.n < len(cell.exam.questions):
        return f"{answers.n} of {len(cell.exam.questions)} questions answered"
    if unscored := gate.minimums.keys() - answers.scores.keys():
        return f"no score under {', '.join(sorted(unscored))}"
    return None


def gate_verdict(gate: Gate, cell: JudgedCell) -> GateVerdict:
    if obstacle := _why_not_comparable(gate, cell):
        return GateVerdict("no verdict", obstacle)
    scores = {name: cell.totals.answers.scores[name].value for name in gate.minimums}
    figures = [
        f"{short_name(name)} {percent(score)}, needs {percent(max(gate.minimums[name], 0))}"
        for name, score in scores.items()
    ]
    if gate.unchecked:
        figures.append(f"{', '.join(gate.unchecked)} not checked")
    is_met = all(score >= gate.minimums[name] for name, score in scores.items())
    return GateVerdict("pass" if is_met else "fail", "; ".join(figures))
