"""The closing table of a sweep. Everything is printed as `Text`, so nothing is read as markup."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from harness.analysis.judged_run import JudgedRun
from harness.analysis.scores import short_name
from harness.report.entry import CellView
from harness.report.family import CellGroup
from harness.report.overview import Overview
from harness.report.policies import PolicyTable
from harness.util.text import number, one_line, percent

STYLES = {"pass": "green", "regression": "bold red", "error": "magenta", "inconclusive": "yellow"}


def print_summary(run: JudgedRun, console: Console) -> None:
    overview = Overview(run)

    def say(text: str, style: str = "", indent: int = 0) -> None:
        if text:
            console.print(Padding(Text(one_line(text), style), (0, 0, 0, indent), expand=False))

    for family in overview.families:
        console.print()
        say(family.title, "bold")
        say(family.protocol, "dim")
        console.print(_table(family))
        say(_odd_answers(family))
        say(family.ranking)
    for policies in overview.policy_tables:
        console.print()
        say(policies.title, "bold")
        console.print(_policy_table(policies))
        say(policies.caption, "dim")
    console.print()
    for entry in overview.having("regression", "error", "inconclusive", "unsupported"):
        marks = "".join(f" ({mark})" for mark in (entry.context, entry.fault_mark) if mark)
        say(f"{entry.status}: {entry.id}{marks}", STYLES.get(entry.status, "dim"))
        say(entry.reason, indent=2)
    for note in overview.notes:
        say(f"Note: {note}", "yellow")
    say(overview.fault_warning, "bold yellow")
    say(overview.uncovered and f"Not covered: {overview.uncovered}.")
    say(" ".join(overview.certainty))
    say(overview.where)
    say(f"{overview.headline} ({overview.tally}).", f"bold {STYLES[overview.status]}")
    if overview.next_command:
        console.print(Text(f"Next: {overview.next_command}"), soft_wrap=True)


def _table(family: CellGroup) -> Table:
    leads = [entry.answers.lead for entry in family.members if entry.answers.lead]
    lead = leads[0].filter if leads else "score"
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column("cell", overflow="fold")
    table.add_column("status", no_wrap=True)
    for heading in ("n", one_line(short_name(lead), 10), "TTFT ms", "tok/s"):
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for entry in family.members:
        score = entry.answers.scores.get(lead)
        figures = (
            str(entry.answers.n),
            percent(score.value if score else None),
            number(entry.ttft_p50_ms),
            number(entry.output_tokens_per_s),
        )
        status = Text(entry.standing, STYLES.get(entry.standing, "dim"))
        table.add_row(_name(entry), status, *(figures if entry.scored else ()))
    return table


def _policy_table(policies: PolicyTable) -> Table:
    table = Table(*policies.columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for column in table.columns:
        column.overflow = "fold"
    for row in policies.rows:
        table.add_row(*(Text(one_line(field)) for field in row))
    return table


def _name(entry: CellView) -> Text:
    name = Text(one_line(entry.id))
    warnings = [mark for mark in (entry.fault_mark, entry.timing_warning) if mark]
    for warning in warnings:
        name.append(f"\n  {one_line(warning)}", "yellow")
    if details := [mark for mark in (entry.build, entry.detectors, *entry.marks) if mark and mark not in warnings]:
        name.append(f"\n  {'; '.join(details)}", "dim")
    return name


def _odd_answers(family: CellGroup) -> str:
    answers = [entry.answers for entry in family.members]
    total, failed = sum(a.n for a in answers), sum(a.failed for a in answers)
    empty, cut = sum(a.empty for a in answers), sum(a.cut for a in answers)
    return f"Answers: {total:,}, of which {empty:,} empty and {cut:,} cut. Failed requests: {failed:,}."
