"""Holds a cell's scores against the threshold of one of vLLM's own tests."""

from dataclasses import dataclass
from typing import Literal

from harness.analysis.judged_run import JudgedCell
from harness.analysis.scores import Answers, short_name
from harness.core.gate import Gate
from harness.util.text import percent


@dataclass(frozen=True)
class GateVerdict:
    status: Literal["pass", "fail", "no verdict"]
    reason: str


def judge_gate(gate: Gate, model: str, answers: Answers, questions: int) -> GateVerdict:
    """Gives a verdict only if the file's model answered every question, asked as the file asks."""
    if model != gate.model:
        return GateVerdict("no verdict", f"it is for {gate.model}")
    if gate.departures:
        return GateVerdict("no verdict", f"{', '.join(gate.departures)} not as in the file")
    if answers.n < questions:
        return GateVerdict("no verdict", f"{answers.n} of {questions} questions answered")
    figures = []
    is_met = True
    for name, minimum in gate.minimums.items():
        score = answers.scores.get(name)
        if score is None or score.n < questions:
            return GateVerdict("no verdict", f"no score under {name}")
        figures.append(f"{short_name(name)} {percent(score.value)}, needs {percent(max(minimum, 0))}")
        is_met &= score.value >= minimum
    if gate.unchecked:
        figures.append(f"{', '.join(gate.unchecked)} not checked")
    return GateVerdict("pass" if is_met else "fail", "; ".join(figures))


def gate_verdict(gate: Gate, cell: JudgedCell) -> GateVerdict:
    return judge_gate(gate, cell.cell.model, cell.totals.answers, len(cell.question_set.questions))
