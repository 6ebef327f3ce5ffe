"""The closing table of a sweep. Everything is printed as `Text`, so nothing is read as markup."""

from pathlib import Path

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


def print_summary(run: JudgedRun, console: Console, report: Path | None = None) -> None:
    overview = Overview(run)

    def say(text: str, style: str = "", indent: int = 0) -> None:
        if text:
            console.print(Padding(Text(one_line(text), style), (0, 0, 0, indent), expand=False))

    console.print()
    say(" ".join(overview.definitions), "dim")
    for group in overview.families:
        console.print()
        say(group.title, "bold")
        say(group.protocol, "dim")
        if group.members[0].judged.tracer_only:
            console.print(_tracer_table(group))
            continue
        console.print(_table(group))
        if any(view.accuracy_untested for view in group.members):
            say("* Passed on logprobs alone: accuracy untested.")
        say(_odd_answers(group))
        say(group.ranking)
    for policies in overview.policy_tables:
        console.print()
        say(policies.title, "bold")
        console.print(_policy_table(policies))
        say(policies.caption, "dim")
    console.print()
    for view in overview.having("regression", "error", "inconclusive", "unsupported"):
        marks = "".join(f" ({mark})" for mark in (view.context, view.fault_mark) if mark)
        say(f"{view.status}: {view.label}{marks}", STYLES.get(view.status, "dim"))
        say(view.reason, indent=2)
        if view.trace:
            say(" ".join(view.trace.findings()), indent=2)
        if view.trace and view.trace.replay:
            console.print(Text(f"  Replay: {view.trace.replay_command}"), soft_wrap=True)
    for note in overview.notes:
        say(f"Note: {note}", "yellow")
    say(overview.fault_warning, "bold yellow")
    say(overview.uncovered and f"Not covered: {overview.uncovered}.")
    say(" ".join(overview.certainty))
    say(overview.where)
    say(f"{overview.headline} ({overview.tally}).", f"bold {STYLES[overview.status]}")
    if overview.status == "inconclusive":
        say(overview.next_step)
    if report:
        console.print(Text(f"Report: {report}"), soft_wrap=True)
    if overview.next_command:
        console.print(Text(f"Next: {overview.next_command}"), soft_wrap=True)


def _empty_table(*figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    table.add_column("cell", overflow="fold")
    table.add_column("status", no_wrap=True)
    for heading in figures:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    return table


def _tracer_table(group: CellGroup) -> Table:
    table = _empty_table("steps", "error of bound", "seconds")
    for view in group.members:
        status = Text(view.standing, STYLES.get(view.standing, "dim"))
        if view.trace:
            trace = view.trace.trace
            table.add_row(_name(view), status, f"{trace.steps:,}", view.trace.error, f"{trace.seconds:.0f}")
        else:
            table.add_row(_name(view), status)
    return table


def _table(group: CellGroup) -> Table:
    leads = [view.answers.lead for view in group.members if view.answers.lead]
    lead = leads[0].filter if leads else "score"
    table = _empty_table("n", one_line(short_name(lead), 10), "TTFT ms", "tok/s")
    for view in group.members:
        score = view.answers.scores.get(lead)
        figures = (
            str(view.answers.n),
            percent(score.value if score else None),
            number(view.ttft_p50_ms),
            number(view.output_tokens_per_s),
        )
        status = Text(view.standing, STYLES.get(view.standing, "dim"))
        if view.accuracy_untested:
            status.append("*")
        table.add_row(_name(view), status, *(figures if view.scored else ()))
    return table


def _policy_table(policies: PolicyTable) -> Table:
    table = Table(*policies.columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for column in table.columns:
        column.overflow = "fold"
    for row in policies.rows:
        table.add_row(*(Text(one_line(field)) for field in row))
    return table


def _name(view: CellView) -> Text:
    name = Text(one_line(view.label))
    warnings = [mark for mark in (view.fault_mark, view.timing_warning) if mark]
    for warning in warnings:
        name.append(f"\n  {one_line(warning)}", "yellow")
    shown_elsewhere = [*warnings, "accuracy untested"]
    if details := [mark for mark in (view.build, *view.marks) if mark and mark not in shown_elsewhere]:
        name.append(f"\n  {'; '.join(details)}", "dim")
    return name


def _odd_answers(group: CellGroup) -> str:
    answers = [view.answers for view in group.members]
    total = sum(tally.n for tally in answers)
    empty = sum(tally.empty for tally in answers)
    at_limit = sum(tally.cut for tally in answers)
    failed = sum(tally.failed for tally in answers)
    return f"Answers: {total:,} ({empty:,} empty, {at_limit:,} reached max_tokens). Failed requests: {failed:,}."
