"""Prints the end of a sweep. Everything is printed as `Text`, so nothing is read as markup."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from textwrap import fill

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.scores import short_name
from harness.report import overview
from harness.report.axes import CellName, Names, cell_names
from harness.report.cells import (
    TROUBLE,
    failure_text,
    marks,
    score_summary,
    shown_status,
    timing_summary,
    tracer_summary,
)
from harness.report.groups import CellGroup, cell_groups, speed_ranking
from harness.report.next_step import next_step
from harness.report.policies import policy_tables
from harness.util.text import number, one_line, percent, printable

STYLES = {"pass": "green", "regression": "bold red", "error": "magenta", "inconclusive": "yellow"}
MAX_FAILURES = 8
NOT_TESTED_CHARS = 400


def print_summary(run: JudgedRun, console: Console, report: Path | None = None) -> None:
    """Prints the table, each distinct failure once, what was not tested, and the next command."""
    names = cell_names(run)
    groups = cell_groups(run, names)
    console.print()
    for note in [*overview.run_notes(run, names), overview.fault_warning(run)]:
        _say(console, note, "yellow")
    if any(cell.checks.tracer for cell in run.cells):
        _say(console, " ".join(overview.TERMS[term] for term in ("tracer", "step", "bound")), "dim")
    for policies in policy_tables(groups, names):
        _print_table(console, policies.title, policies.caption, policies.columns, policies.rows)
    for group in groups:
        _print_group(console, group, names)
    _say(console, " ".join(overview.emulation(run.cells)), "dim")

    failures = overview.distinct_failures(run, *TROUBLE, "unsupported")
    for cells in failures[:MAX_FAILURES]:
        _print_failure(console, cells, names)
    if len(failures) > MAX_FAILURES:
        _say(console, f"The report has {len(failures) - MAX_FAILURES} more.")

    console.print()
    if gaps := overview.not_tested(run, names):
        _say(console, one_line(f"Not tested: {'; '.join(gaps)}.", NOT_TESTED_CHARS))
    location = overview.locate(run, names)
    verdict = f"{overview.headline(run)}."
    if len(set(map(shown_status, run.cells))) > 1:
        verdict += f" In all: {overview.tally(run)}."
    if location and location.condition:
        verdict += f" {location.sentence}"
    _say(console, verdict, f"bold {STYLES[run.status]}")
    if report:
        _say_unbroken(console, f"Report: {report}")
    step = next_step(run)
    if run.status == "inconclusive":
        _say(console, step.advice)
    if step.command:
        _say_unbroken(console, f"Next: {step.command}")


def _say(console: Console, text: str, style: str = "", indent: str = "") -> None:
    if text:
        lines = fill(
            one_line(text), console.width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
        console.print(Text(lines, style))


def _say_unbroken(console: Console, text: str) -> None:
    """Prints a path or a command so that it can be copied."""
    console.print(Text(printable(text)), soft_wrap=True)


def _print_table(
    console: Console, title: str, about: str, columns: Sequence[str], rows: Iterable[Sequence[str | Text]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column(Text(columns[0]), overflow="fold")
    table.add_column(Text(columns[1]), no_wrap=True)
    for heading in columns[2:]:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(one_line(field)) if isinstance(field, str) else field for field in row))
    console.print()
    _say(console, title, "bold")
    _say(console, about, "dim")
    console.print(table)


def _print_group(console: Console, group: CellGroup, names: Names) -> None:
    traced = any(cell.checks.tracer for cell in group.members)
    leads = [score.answers.lead for score in map(score_summary, group.members) if score]
    lead = next((score.filter for score in leads if score), "score")
    columns = ["cell", "status"]
    if not group.evaluated:
        columns += ["steps", "error/bound", "seconds"]
    else:
        columns += ["error/bound"] * traced + ["n", one_line(short_name(lead), 10), "TTFT ms", "tok/s"]

    rows = []
    for cell in group.members:
        status = shown_status(cell)
        row: list[str | Text] = [_name(cell, names[cell.id]), Text(status, STYLES.get(status, "dim"))]
        tracer = tracer_summary(cell)
        if group.evaluated:
            row += [tracer.error if tracer else ""] * traced + _answer_figures(cell, lead)
        elif tracer:
            row += [f"{tracer.trace.steps:,}", tracer.error, f"{tracer.trace.seconds:.0f}"]
        rows.append(row)
    _print_table(console, group.title, group.protocol, columns, rows)
    _say(console, _odd_answers(group))
    _say(console, speed_ranking(group, names))


def _answer_figures(cell: JudgedCell, lead: str) -> list[str]:
    figures = []
    if summary := score_summary(cell):
        score = summary.answers.scores.get(lead)
        figures += [str(summary.answers.n), percent(score.value if score else None)]
    if timing := timing_summary(cell):
        figures += [number(timing.ttft_ms), number(timing.tokens_per_s)]
    return figures


def _name(cell: JudgedCell, name: CellName) -> Text:
    """Writes the cell's label with its marks below. Untested accuracy has its place further down."""
    text = Text(one_line(name.label))
    remarks = marks(cell)
    remarks.pop("accuracy", None)
    for kind in ("fault", "timing"):
        if kind in remarks:
            text.append(f"\n  {one_line(remarks.pop(kind))}", "yellow")
    if details := "; ".join(filter(None, (name.build, *remarks.values()))):
        text.append(f"\n  {one_line(details)}", "dim")
    return text


def _odd_answers(group: CellGroup) -> str:
    answers = [score.answers for score in map(score_summary, group.members) if score]
    odd = {
        "were empty": sum(each.empty for each in answers),
        "reached max_tokens": sum(each.cut for each in answers),
        "failed": sum(each.failed for each in answers),
    }
    listed = ", ".join(f"{times:,} {what}" for what, times in odd.items() if times)
    total = sum(each.n + each.failed for each in answers)
    return listed and f"Of {total:,} answers, {listed}."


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
