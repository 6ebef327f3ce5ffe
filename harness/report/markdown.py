"""summary.md: the verdict and the worst cells, short enough for a pull-request comment."""

import re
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
    for family in overview.families[:MAX_LISTED]:
        facts.append(f"{family.title}: {family.protocol}. {family.ranking}")
    about = [run.name, overview.hardware, *overview.references, overview.tally]
    blocks = [
        f"## {GLYPHS[overview.status]} kvharness: {overview.headline}",
        "Run " + " · ".join(_text(part) for part in about if part),
        "\n".join(f"- {_text(fact, 500)}" for fact in facts if fact),
    ]
    if (command := overview.next_command) and len(command) <= MAX_COMMAND_CHARS:
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", command))])
        blocks += [overview.next_step, f"{fence}sh\n{command}\n{fence}"]
    for table in overview.policy_tables[:MAX_POLICY_TABLES]:
        rows = [table.columns, *table.rows[:MAX_ROWS]]
        head, *body = (f"| {' | '.join(_text(field, 60) for field in row)} |" for row in rows)
        grid = "\n".join([head, "|---" * len(table.columns) + "|", *body])
        blocks += [f"### {_text(table.title)}", grid, _text(table.caption)]
    return "\n\n".join([*blocks, *_table(overview.entries)]) + "\n"


def _table(entries: list[CellView]) -> list[str]:
    rows = [_row(entry) for entry in worst_first(entries)[:MAX_ROWS]]
    shown = sum(total <= MAX_TABLE_BYTES for total in accumulate(len(row.encode()) for row in rows))
    table = "\n".join([f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", *rows[:shown]])
    hidden = len(entries) - shown
    return [table, f"{count(hidden, 'more cell')}, none worse, in index.html."] if hidden else [table]


def _row(entry: CellView) -> str:
    answers, paired = entry.answers, entry.paired
    odd = {"failed": answers.failed, "empty": answers.empty, "cut": answers.cut}
    asides = ", ".join(f"{found} {name}" for name, found in odd.items() if found)
    scores = ", ".join(f"{percent(s.value)} {short_name(name)}" for name, s in answers.scores.items())
    low, high = paired.drop_interval if paired else (None, None)
    fields = [
        f"{entry.id} ({entry.context})" if entry.context else entry.id,
        "; ".join([f"{GLYPHS[entry.standing]} {entry.standing}", *entry.marks]),
        entry.judged.exam.dataset,
        f"{answers.n}{asides and f' ({asides})'}" if entry.scored else MISSING,
        scores or MISSING,
        f"{change(paired.drop)} ({change(high)} to {change(low)})" if paired else MISSING,
        number(entry.ttft_p50_ms),
        number(entry.output_tokens_per_s),
        entry.detectors if entry.status == "pass" else ": ".join(filter(None, (entry.detectors, entry.reason))),
    ]
    return f"| {' | '.join(_text(field) for field in fields)} |"


def _text(text: str, chars: int = 300) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", one_line(text, chars))
    escaped = re.sub(r"^(\d*)([-+.)])(?=[- ]|$)", r"\1\\\2", escaped)
    # GitHub makes mentions, references and links out of these even when they are escaped.
    return re.sub(r"@|#|:(?=//)|www(?=\.)", "\\g<0>\N{ZERO WIDTH SPACE}", escaped)
