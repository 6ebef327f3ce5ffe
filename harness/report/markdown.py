"""Writes summary.md: the verdict and the worst cells, short enough for a pull-request comment."""

from harness.analysis.earlier_run import changes_in
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.report import overview
from harness.report.axes import Names, cell_names
from harness.report.cells import detector_summary, failure_text, figure_texts, marks, severity, shown_status
from harness.report.groups import cell_groups, speed_ranking
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.report.next_step import next_step
from harness.report.policies import policy_tables
from harness.report.pull_request import pull_request_block
from harness.util.text import GLYPHS, MISSING, count

MAX_ROWS = 40
MAX_TABLE_BYTES = 30_000
MAX_BEFORE_AFTER_BYTES = 16_000
MAX_LISTED = 8
MAX_POLICY_TABLES = 3
MAX_COMMAND_CHARS = 2000
COLUMNS = ("error/bound", "n", "score", "change, points", "tok/s ratio", "TTFT ratio", "tok/s", "TTFT ms")


def summary_md(run: JudgedRun) -> str:
    names = cell_names(run)
    groups = cell_groups(run, names)
    notes = overview.run_notes(run) + overview.tracer_notes(run)
    facts = [*notes[:MAX_LISTED], overview.where(run, names)]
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
    worst = sorted(run.cells, key=severity)[:MAX_ROWS]
    figures = [figure_texts(cell) for cell in worst]
    columns = [column for column in COLUMNS if any(column in texts for texts in figures)]
    rows = []
    room_bytes = MAX_TABLE_BYTES
    for cell, texts in zip(worst, figures, strict=True):
        row = _row(cell, names[cell.id].context, [texts.get(column, MISSING) for column in columns])
        room_bytes -= len(row.encode())
        if room_bytes > 0:
            rows.append(row)
    blocks = [grid(["cell", "status", *columns, "evidence"], rows)]
    if hidden := len(run.cells) - len(rows):
        blocks.append(f"{count(hidden, 'more cell')}, none worse, in index.html.")
    return blocks


def _row(cell: JudgedCell, context: str, figures: list[str]) -> str:
    name = f"{cell.id} ({context})" if context else cell.id
    status = shown_status(cell)
    evidence = detector_summary(cell) if cell.verdict.status == "pass" else failure_text(cell)
    marked_status = "; ".join([f"{GLYPHS[status]} {status}", *marks(cell).values()])
    return table_row([name, marked_status, *figures, evidence])
