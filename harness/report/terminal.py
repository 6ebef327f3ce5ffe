"""Prints the end of a run. Everything is printed as `Text`, so nothing is read as markup."""

import re
from pathlib import Path
from textwrap import wrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.totals import short_name
from harness.core.evidence import Completion
from harness.core.faults import FAULTS
from harness.report import overview
from harness.report.axes import CellName, Names, cell_names
from harness.report.cells import TROUBLE, failure_text, figure_texts, having, marks, shown_status, tracer_summary
from harness.report.groups import CellGroup, cell_groups, speed_ranking
from harness.report.next_step import next_step
from harness.report.policies import policy_tables
from harness.util.text import MISSING, one_line, printable

STYLES = {"pass": "green", "regression": "bold red", "error": "magenta", "inconclusive": "yellow"}
ANSWER_COLUMNS = ("error/bound", "n", "score", "tok/s", "TTFT ms")
RATIO_OF = {"tok/s": "tok/s ratio", "TTFT ms": "TTFT ratio"}
RATIOS = "x: times the baseline's figure on the same requests, with the 95% interval."
TRACER_COLUMNS = ("steps", "error/bound")
EXAMPLES = 3
MAX_FAILURES = 8
NOT_TESTED_CHARS = 400


def print_summary(run: JudgedRun, console: Console, report: Path | None = None) -> None:
    """Prints the table, each distinct failure once, what was not tested, and the next command."""
    names = cell_names(run)
    groups = cell_groups(run, names)
    console.print()
    for note in overview.run_notes(run):
        _say(console, note, "yellow")
    if any(cell.checks.tracer for cell in run.cells):
        _say(console, " ".join(overview.TERMS[term] for term in ("tracer", "step", "bound")), "dim")
    for policies in policy_tables(groups, names):
        rows = [[_stacked(one_line(field)) for field in row] for row in policies.rows]
        _print_table(console, policies.title, policies.caption, policies.columns, rows)
    for group in groups:
        _print_group(console, group, names)
    _say(console, " ".join(overview.emulation(run.cells)), "dim")

    failures = overview.distinct_failures(run, *TROUBLE, "unsupported")
    for cells in failures[:MAX_FAILURES]:
        _print_failure(console, cells, names)
    if len(failures) > MAX_FAILURES:
        _say(console, f"The report has {len(failures) - MAX_FAILURES} more.")

    console.print()
    gaps = overview.not_tested(run, names)
    for cell in having(run.cells, "unsupported"):  # Its reason has just been printed.
        gaps = [gap.removesuffix(f": {cell.result.reason}") for gap in gaps]
    if gaps:
        _say(console, one_line(f"Not tested: {'; '.join(gaps)}.", NOT_TESTED_CHARS))
    verdict = f"{overview.headline(run)}."
    if len(set(map(shown_status, run.cells))) > 1:
        verdict += f" In all: {overview.tally(run)}."
    _say(console, f"{verdict} {overview.where(run, names)}", f"bold {STYLES[run.status]}")
    if report:
        _say_unbroken(console, f"Report: {report}")
    step = next_step(run)
    if run.status == "inconclusive":
        _say(console, step.advice)
    if step.command:
        _say_unbroken(console, f"Next: {step.command}")


def _say(console: Console, text: str, style: str = "", indent: str = "") -> None:
    for line in wrap(one_line(text), console.width - len(indent), break_on_hyphens=False):
        console.print(Text(indent + line, style))


def _say_unbroken(console: Console, text: str) -> None:
    """Prints a path or a command so that it can be copied."""
    console.print(Text(printable(text)), soft_wrap=True)


def _print_table(console: Console, title: str, about: str, columns: list[str], rows: list[list[Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column(Text(columns[0]), overflow="fold")
    table.add_column(Text(columns[1]), no_wrap=True)
    for heading in columns[2:]:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    console.print()
    _say(console, title, "bold")
    _say(console, about, "dim")
    console.print(table)


def _print_group(console: Console, group: CellGroup, names: Names) -> None:
    figures = [figure_texts(cell) for cell in group.members]
    wanted = ANSWER_COLUMNS if group.evaluated else TRACER_COLUMNS
    columns = [column for column in wanted if any(column in texts for texts in figures)]
    rows = []
    for cell, texts in zip(group.members, figures, strict=True):
        status = Text(shown_status(cell), STYLES.get(shown_status(cell), "dim"))
        row = [_figure(texts, column) for column in columns]
        rows.append([_name(cell, names[cell.id]), status, *row])
    _print_table(console, group.title, group.protocol, ["cell", "status", *columns], rows)
    if any("tok/s ratio" in texts for texts in figures):
        _say(console, RATIOS, "dim")
    _say(console, speed_ranking(group, names))


def _stacked(figure: str) -> Text:
    """Puts a ratio's interval below it, so that a table fits 80 columns."""
    return Text(re.sub(r"^([\d.]+) \((.*)\)(.?)$", r"\1x\3\n\2", figure))


def _figure(texts: dict[str, str], column: str) -> Text:
    """Prefers a ratio, since the figures of two rows were measured at different times."""
    if ratio := texts.get(RATIO_OF.get(column, "")):
        return _stacked(ratio)
    return Text(texts.get(column, ""))


def _name(cell: JudgedCell, name: CellName) -> Text:
    """Writes the cell's label with its marks below. Untested accuracy is told further down."""
    text = Text(one_line(name.label))
    remarks = marks(cell)
    remarks.pop("accuracy", None)
    for kind in ("fault", "timing"):
        if kind in remarks:
            text.append(f"\n  {one_line(remarks.pop(kind))}", "yellow")
    if details := "; ".join(filter(None, (name.build, *remarks.values()))):
        text.append(f"\n  {one_line(details)}", "dim")
    return text


def _print_failure(console: Console, cells: list[JudgedCell], names: Names) -> None:
    first = cells[0]
    status = first.verdict.status
    console.print()
    _say(console, f"{status}: {overview.name_cells(cells, names)}", STYLES.get(status, "dim"))
    reason = failure_text(first)
    if any(failure_text(cell) != reason for cell in cells):
        reason = f"In the first, {reason}"
    _say(console, reason, indent="  ")
    if tracer := tracer_summary(first):
        for finding in tracer.findings():
            _say(console, finding, indent="  ")
        if tracer.replay:
            _say_unbroken(console, f"  Replay: {tracer.replay_command}")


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
    """Prints a reproduction: the broken engine beside the fixed one."""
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
