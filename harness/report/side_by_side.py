"""Prints a reproduction: the broken engine beside the fixed one."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.judged_run import JudgedCell
from harness.analysis.totals import short_name
from harness.core.evidence import Completion
from harness.core.faults import FAULTS
from harness.util.text import MISSING, one_line

EXAMPLES = 3


def _answers(cell: JudgedCell) -> dict[str, Completion]:
    """Returns the answers by the question's text, or the probe's name."""
    evidence = cell.result.evidence
    questions = {question.id: question.text for question in cell.question_set.questions}
    answers = {one_line(questions[sample.id], 90): sample.completion for sample in evidence.samples}
    for result in evidence.waves:
        for index, completion in enumerate(result.completions):
            answers[f"probe {result.wave.name}/{index}"] = completion
    return answers


def print_side_by_side(broken: JudgedCell, fixed: JudgedCell, console: Console) -> None:
    fault = FAULTS[broken.cell.fault]
    cells = (broken, fixed)
    table = Table(show_lines=True, expand=True)
    for title, ratio in (("", 2), (f"broken (injected: {broken.cell.fault})", 3), ("fixed", 3)):
        table.add_column(Text(title), ratio=ratio, overflow="fold")

    def row(*texts: str) -> None:
        table.add_row(*(Text(one_line(text, 400)) for text in texts))

    row("status", *(cell.verdict.status for cell in cells))
    tallies = [cell.totals.answers for cell in cells]
    for name in dict.fromkeys(name for answers in tallies for name in answers.scores):
        scores = [answers.scores.get(name) for answers in tallies]
        figures = [f"{score.value:.4f} (n={score.n})" if score else MISSING for score in scores]
        row(f"{broken.question_set.dataset}, {short_name(name)}", *figures)
    row("empty / reached max_tokens", *(f"{answers.empty} / {answers.cut}" for answers in tallies))
    row("evidence", *(cell.verdict.reason for cell in cells))
    wrong = _answers(broken)
    right = _answers(fixed)
    differing = [asked for asked in wrong if asked in right and wrong[asked].text != right[asked].text]
    for asked in differing[:EXAMPLES]:
        row(asked, *(one_line(side[asked].error or side[asked].text, 200) for side in (wrong, right)))
    console.print(table)
    console.print(Text(f"{fault.mechanism}\nReported in: {', '.join(fault.reports)}"))
