"""summary.md: the verdict and the worst cells, short enough for a pull-request comment."""

from itertools import accumulate

from harness.analysis.before_after import changes_in
from harness.analysis.judged_run import JudgedRun
from harness.analysis.scores import short_name
from harness.report.entry import CellView, worst_first
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.report.overview import Overview, as_overview
from harness.report.pull_request import pull_request_block
from harness.util.text import GLYPHS, MISSING, change, count, number, percent

MAX_ROWS = 40
MAX_TABLE_BYTES = 30_000
MAX_BEFORE_AFTER_BYTES = 16_000
MAX_LISTED = 8
MAX_POLICY_TABLES = 3
MAX_COMMAND_CHARS = 2000
COLUMNS = ("cell", "status", "dataset", "n", "score", "change, points", "TTFT ms", "tokens/s", "evidence")
TRACER_COLUMNS = ("cell", "status", "steps checked", "error, of bound", "evidence")


def summary_md(judged: JudgedRun | Overview) -> str:
    overview = as_overview(judged)
    run = overview.run
    facts = [
        overview.fault_warning,
        *overview.notes[:MAX_LISTED],
        overview.where,
        " ".join(overview.certainty[:-1]),
        *overview.certainty[-1:],  # The longest, which would be cut off after the others.
        overview.uncovered and f"Not covered: {overview.uncovered}.",
    ]
    for group in overview.families[:MAX_LISTED]:
        facts.append(f"{group.title}: {group.protocol}. {group.ranking}")
    about = [run.name, overview.hardware, *overview.references, overview.tally]
    blocks = [
        f"## {GLYPHS[overview.status]} kvharness: {overview.headline}",
        "Run " + " · ".join(as_text(part) for part in about if part),
        " ".join(overview.definitions),
        bullets(facts),
    ]
    if (command := overview.next_command) and len(command) <= MAX_COMMAND_CHARS:
        blocks += [as_text(overview.next_step, 500), shell_block(command)]
    for table in overview.policy_tables[:MAX_POLICY_TABLES]:
        rows = [table_row(row, 60) for row in table.rows[:MAX_ROWS]]
        blocks += [f"### {as_text(table.title)}", grid(table.columns, rows), as_text(table.caption)]
    blocks += _table(overview.entries, overview.tracers_only)
    return "\n\n".join([*blocks, *_before_and_after(run)]) + "\n"


def _before_and_after(run: JudgedRun) -> list[str]:
    if not run.against:
        return []
    if any(cell.before for cell in run.cells):
        return [pull_request_block(changes_in(run), max_bytes=MAX_BEFORE_AFTER_BYTES).rstrip()]
    return ["This run holds no figures of the `against` run. `kvharness compare BEFORE AFTER --markdown` gives them."]


def _table(entries: list[CellView], tracers_only: bool) -> list[str]:
    rows = [_row(view, tracers_only) for view in worst_first(entries)[:MAX_ROWS]]
    shown = sum(total <= MAX_TABLE_BYTES for total in accumulate(len(row.encode()) for row in rows))
    table = grid(TRACER_COLUMNS if tracers_only else COLUMNS, rows[:shown])
    hidden = len(entries) - shown
    return [table, f"{count(hidden, 'more cell')}, none worse, in index.html."] if hidden else [table]


def _row(view: CellView, tracers_only: bool) -> str:
    fields = [
        f"{view.id} ({view.context})" if view.context else view.id,
        "; ".join([f"{GLYPHS[view.standing]} {view.standing}", *view.marks]),
        *(_tracer_figures(view) if tracers_only else _answer_figures(view)),
        view.grounds if view.status == "pass" else "; ".join(filter(None, (view.grounds, view.reason))),
    ]
    return table_row(fields)


def _tracer_figures(view: CellView) -> list[str]:
    return [number(view.trace.trace.steps), view.trace.error] if view.trace else [MISSING, MISSING]


def _answer_figures(view: CellView) -> list[str]:
    answers = view.answers
    paired = view.paired
    odd = {"failed": answers.failed, "empty": answers.empty, "reached max_tokens": answers.cut}
    asides = ", ".join(f"{times} {name}" for name, times in odd.items() if times)
    scores = ", ".join(f"{percent(s.value)} {short_name(name)}" for name, s in answers.scores.items())
    low, high = paired.drop_interval if paired else (None, None)
    return [
        view.judged.exam.dataset,
        f"{answers.n}{asides and f' ({asides})'}" if view.scored else MISSING,
        scores or MISSING,
        f"{change(paired.drop)} ({change(high)} to {change(low)})" if paired else MISSING,
        number(view.ttft_p50_ms),
        number(view.output_tokens_per_s),
    ]
