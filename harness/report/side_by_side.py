"""A reproduction on the terminal: the broken engine beside the fixed one."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.judged_run import JudgedCell
from harness.analysis.scores import short_name, tally
from harness.core.evidence import Completion
from harness.core.faults import FAULTS
from harness.util.text import MISSING, one_line

EXAMPLES = 3


def _answers(cell: JudgedCell) -> dict[str, Completion]:
    evidence, questions = cell.result.evidence, {question.id: question.text for question in cell.exam.questions}
    found = {one_line(questions[sample.id], 90): sample.completion for sample in evidence.samples}
    for result in evidence.waves:
        found |= {f"probe {result.wave.name}/{index}": answer for index, answer in enumerate(result.completions)}
    return found


def print_side_by_side(broken: JudgedCell, fixed: JudgedCell, console: Console) -> None:
    kind, cells = FAULTS[broken.cell.fault], (broken, fixed)
    table = Table(show_lines=True, expand=True)
    for title, ratio in (("", 2), (f"broken (injected: {broken.cell.fault})", 3), ("fixed", 3)):
        table.add_column(Text(title), ratio=ratio, overflow="fold")

    def row(*texts: str) -> None:
        table.add_row(*(Text(one_line(text, 400)) for text in texts))

    row("status", *(cell.verdict.status for cell in cells))
    tallies = [tally(cell.result.evidence.samples) for cell in cells]
    for name in dict.fromkeys(name for found in tallies for name in found.scores):
        scores = (found.scores.get(name) for found in tallies)
        row(
            f"{broken.exam.dataset}, {short_name(name)}",
            *(f"{s.value:.4f} (n={s.n})" if s else MISSING for s in scores),
        )
    row("empty / cut answers", *(f"{found.empty} / {found.cut}" for found in tallies))
    row("evidence", *(cell.verdict.reason for cell in cells))
    wrong, right = _answers(broken), _answers(fixed)
    for asked in [key for key in wrong if key in right and wrong[key].text != right[key].text][:EXAMPLES]:
        row(asked, *(one_line(side[asked].error or side[asked].text, 200) for side in (wrong, right)))
    console.print(table)
    console.print(Text(f"{kind.mechanism}\nReported in: {', '.join(kind.reports)}"))
