"""summary.md: the verdict and the worst cells, short enough for a pull-request comment."""

import re
from collections.abc import Sequence
from itertools import accumulate

from harness.analysis.scores import short_name
from harness.report.entry import CellView, worst_first
from harness.report.overview import Overview
from harness.util.text import GLYPHS, MISSING, change, count, number, one_line, percent

MAX_ROWS = 40
MAX_TABLE_BYTES = 30_000
MAX_LISTED = 8
MAX_POLICY_TABLES = 3
MAX_COMMAND_CHARS = 2000
COLUMNS = ("cell", "status", "dataset", "n", "score", "change, points", "TTFT ms", "tokens/s", "evidence")
TRACER_COLUMNS = ("cell", "status", "steps checked", "error, of bound", "evidence")


def summary_md(overview: Overview) -> str:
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
        "Run " + " · ".join(_text(part) for part in about if part),
        " ".join(overview.definitions),
        "\n".join(f"- {_text(fact, 500)}" for fact in facts if fact),
    ]
    if (command := overview.next_command) and len(command) <= MAX_COMMAND_CHARS:
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", command))])
        blocks += [_text(overview.next_step, 500), f"{fence}sh\n{command}\n{fence}"]
    for table in overview.policy_tables[:MAX_POLICY_TABLES]:
        rows = [_line(row, 60) for row in table.rows[:MAX_ROWS]]
        blocks += [f"### {_text(table.title)}", _grid(table.columns, rows), _text(table.caption)]
    return "\n\n".join([*blocks, *_table(overview.entries, overview.tracers_only)]) + "\n"


def _line(fields: Sequence[str], chars: int = 300) -> str:
    return f"| {' | '.join(_text(field, chars) for field in fields)} |"


def _grid(columns: Sequence[str], rows: Sequence[str]) -> str:
    return "\n".join([_line(columns), "|---" * len(columns) + "|", *rows])


def _table(entries: list[CellView], tracers_only: bool) -> list[str]:
    rows = [_row(view, tracers_only) for view in worst_first(entries)[:MAX_ROWS]]
    shown = sum(total <= MAX_TABLE_BYTES for total in accumulate(len(row.encode()) for row in rows))
    table = _grid(TRACER_COLUMNS if tracers_only else COLUMNS, rows[:shown])
    hidden = len(entries) - shown
    return [table, f"{count(hidden, 'more cell')}, none worse, in index.html."] if hidden else [table]


def _row(view: CellView, tracers_only: bool) -> str:
    fields = [
        f"{view.id} ({view.context})" if view.context else view.id,
        "; ".join([f"{GLYPHS[view.standing]} {view.standing}", *view.marks]),
        *(_tracer_figures(view) if tracers_only else _answer_figures(view)),
        view.grounds if view.status == "pass" else "; ".join(filter(None, (view.grounds, view.reason))),
    ]
    return _line(fields)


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


def _text(text: str, chars: int = 300) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text, chars))
    escaped = re.sub(r"^(\d*)([-+.)])(?=[- ]|$)", r"\1\\\2", escaped)
    # GitHub makes mentions, references and links out of these even when they are escaped.
    return re.sub(r"@|#|:(?=//)|www(?=\.)", "\\g<0>\N{ZERO WIDTH SPACE}", escaped)
