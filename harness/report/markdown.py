"""Writes summary.md: the verdict and the worst cells, short enough for a pull-request comment."""

from harness.analysis.before_after import changes_in
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.scores import short_name
from harness.report import overview
from harness.report.axes import Names, cell_names
from harness.report.cells import (
    detector_summary,
    marks,
    reason_of,
    score_summary,
    severity,
    shown_status,
    timing_summary,
    tracer_summary,
)
from harness.report.groups import cell_groups, speed_ranking
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.report.next_step import next_step
from harness.report.policies import policy_tables
from harness.report.pull_request import pull_request_block
from harness.util.text import GLYPHS, MISSING, change, count, number, percent

MAX_ROWS = 40
MAX_TABLE_BYTES = 30_000
MAX_BEFORE_AFTER_BYTES = 16_000
MAX_LISTED = 8
MAX_POLICY_TABLES = 3
MAX_COMMAND_CHARS = 2000
ANSWER_COLUMNS = ("dataset", "n", "score", "change, points", "TTFT ms", "tokens/s")
TRACER_COLUMNS = ("steps checked", "error, of bound")


def summary_md(run: JudgedRun) -> str:
    names = cell_names(run)
    groups = cell_groups(run, names)
    notes = overview.run_notes(run, names) + overview.tracer_notes(run)
    facts = [overview.fault_warning(run), *notes[:MAX_LISTED]]
    if location := overview.locate(run, names):
        facts.append(location.sentence)
    for gap in overview.not_tested(run, names)[:MAX_LISTED]:
        facts.append(f"Not tested: {gap}.")
    facts += [*overview.emulation(run.cells), " ".join(overview.certainty(run))]
    for group in groups[:MAX_LISTED]:
        facts.append(f"{group.title}: {group.protocol}. {speed_ranking(group, names)}")
    about = [*overview.run_facts(run)[:MAX_LISTED], overview.tally(run)]

    blocks = [
        f"## {GLYPHS[run.status]} kvharness: {overview.headline(run)}",
        "Run " + " · ".join(map(as_text, filter(None, about))),
        " ".join(overview.TERMS[term] for term in overview.terms_of(run)),
        bullets(facts, 700),
    ]
    step = next_step(run)
    if step.command and len(step.command) <= MAX_COMMAND_CHARS:
        blocks += [as_text(step.advice, 500), shell_block(step.command)]
    for table in policy_tables(groups, names)[:MAX_POLICY_TABLES]:
        rows = [table_row(row, 60) for row in table.rows[:MAX_ROWS]]
        blocks += [f"### {as_text(table.title)}", grid(table.columns, rows), as_text(table.caption)]
    blocks += _table(run, names)
    if any(cell.before for cell in run.cells):
        block = pull_request_block(changes_in(run), max_bytes=MAX_BEFORE_AFTER_BYTES)
        blocks.append(block.rstrip())
    elif run.against:
        blocks.append("`kvharness compare BEFORE AFTER --markdown` gives the `against` run's figures.")
    return "\n\n".join(blocks) + "\n"


def _table(run: JudgedRun, names: Names) -> list[str]:
    evaluated = any(cell.checks.evaluation for cell in run.cells)
    rows = []
    room_bytes = MAX_TABLE_BYTES
    for cell in sorted(run.cells, key=severity)[:MAX_ROWS]:
        figures = _answer_figures(cell) if evaluated else _tracer_figures(cell)
        row = _row(cell, names[cell.id].context, figures)
        room_bytes -= len(row.encode())
        if room_bytes < 0:
            break
        rows.append(row)
    columns = ANSWER_COLUMNS if evaluated else TRACER_COLUMNS
    blocks = [grid(["cell", "status", *columns, "evidence"], rows)]
    if hidden := len(run.cells) - len(rows):
        blocks.append(f"{count(hidden, 'more cell')}, none worse, in index.html.")
    return blocks


def _row(cell: JudgedCell, context: str, figures: list[str]) -> str:
    name = f"{cell.id} ({context})" if context else cell.id
    status = shown_status(cell)
    evidence = [detector_summary(cell)]
    if cell.verdict.status != "pass":
        evidence.append(reason_of(cell))
    marked_status = "; ".join([f"{GLYPHS[status]} {status}", *marks(cell).values()])
    return table_row([name, marked_status, *figures, "; ".join(filter(None, evidence))])


def _tracer_figures(cell: JudgedCell) -> list[str]:
    if tracer := tracer_summary(cell):
        return [f"{tracer.trace.steps:,}", tracer.error]
    return [MISSING] * len(TRACER_COLUMNS)


def _answer_figures(cell: JudgedCell) -> list[str]:
    figures = dict.fromkeys(ANSWER_COLUMNS, MISSING)
    if cell.checks.evaluation:
        figures["dataset"] = cell.question_set.dataset
    if summary := score_summary(cell):
        answers = summary.answers
        figures["n"] = str(answers.n)
        odd = {"failed": answers.failed, "empty": answers.empty, "reached max_tokens": answers.cut}
        if asides := ", ".join(f"{times} {name}" for name, times in odd.items() if times):
            figures["n"] += f" ({asides})"
        scores = [f"{percent(each.value)} {short_name(name)}" for name, each in answers.scores.items()]
        figures["score"] = ", ".join(scores) or MISSING
        if paired := summary.paired:
            low, high = paired.drop_interval
            figures["change, points"] = f"{change(paired.drop)} ({change(high)} to {change(low)})"
    if timing := timing_summary(cell):
        figures["TTFT ms"] = number(timing.ttft_ms)
        figures["tokens/s"] = number(timing.tokens_per_s)
    return list(figures.values())
