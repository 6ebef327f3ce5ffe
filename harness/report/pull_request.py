"""The block for a pull request: stored cells before and after a change, with the code and the commands behind them."""

from collections import Counter
from collections.abc import Sequence

from harness.analysis.before_after import Change
from harness.analysis.judged_run import JudgedCell
from harness.core.evidence import Geometry
from harness.core.source import Source
from harness.report.change_section import change_section, commands_block, sides_of, standing
from harness.report.markdown_text import bullets, grid, table_row
from harness.util.text import GLYPHS, count
from harness.verdict.records import worst

MAX_ROWS = 40
MAX_SECTIONS_BYTES = 45_000  # GitHub takes 65,536 characters.
COMMIT_CHARS = 12
NOT_RECORDED = "not recorded"
FIRST_TO_LAST = ("regression", "error", "fixed", "inconclusive", "pass", "unsupported")
CHECKOUTS = {True: "dirty", False: "clean", None: "local changes unknown"}


def _outcome(change: Change) -> str:
    return "fixed" if change.fixed else change.verdict.status


def _source_text(source: Source) -> str:
    words = [source.version] if source.version else []
    if source.commit:
        words.append(f"commit {source.commit[:COMMIT_CHARS]} ({CHECKOUTS[source.dirty]})")
    elif source.name or source.role == "vLLM":
        words.append("no git commit")
    return ", ".join(words) or NOT_RECORDED


def _setup(change: Change, side: JudgedCell) -> dict[str, str | None]:
    """None is what this cell's files do not say."""
    result = side.result
    geometry = result.evidence.geometry or Geometry()
    model = change.cell.cell.model
    if not change.cell.checks.evaluation:
        model = f"the tracer of {model}"
    elif geometry.model_revision:
        model += f", revision {geometry.model_revision[:COMMIT_CHARS]}"
    facts = {
        "hardware": side.hardware,
        "model": model if result.evidence.geometry else None,
        "vLLM": geometry.vllm_version and f"{geometry.vllm_version}, commit {NOT_RECORDED}",
        "torch": geometry.torch_version,
    }
    if result.driver:
        facts["GPU driver"] = result.driver
    for source in result.sources:
        facts[f"{source.role} {source.name}".strip()] = _source_text(source)
    return facts


def _setup_table(changes: Sequence[Change]) -> str:
    """Where the cells of a side differ, it lists each value."""
    values: dict[str, dict[str, list[str]]] = {}
    for change in changes:
        for side_name, side in sides_of(change).items():
            for fact, value in _setup(change, side).items():
                stated = values.setdefault(fact, {"Before": [], "After": []})[side_name]
                if value and value not in stated:
                    stated.append(value)
    rows = []
    for fact, by_side in values.items():
        rows.append(table_row([fact, *("; ".join(stated) or NOT_RECORDED for stated in by_side.values())]))
    return grid(["", "before", "after"], rows[:MAX_ROWS])


def _overview(changes: Sequence[Change], untested: Sequence[str]) -> list[str]:
    outcomes = Counter(map(_outcome, changes))
    tally = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.items())
    rows = []
    for change in changes[:MAX_ROWS]:
        rows.append(table_row([change.cell.id, standing(change.before), standing(change.after, change.fixed)], 120))
    statuses = [change.verdict.status for change in changes]
    blocks = [grid(["cell", "before", "after"], rows)]
    if untested:
        statuses.append("inconclusive")
        blocks.append(bullets([f"Not tested: {sentence}" for sentence in untested]))
    return [f"## {GLYPHS[worst(statuses)]} kvharness, before and after: {tally}", *blocks]


def _sections(changes: Sequence[Change], max_bytes: int) -> list[str]:
    """Of as many of the first changes as fit, and at least of one."""
    sections: list[str] = []
    for change in changes:
        section = change_section(change)
        max_bytes -= len(section.encode())
        if sections and max_bytes < 0:
            break
        sections.append(section)
    return sections


def pull_request_block(
    changes: Sequence[Change], command: str = "", max_bytes: int = MAX_SECTIONS_BYTES, untested: Sequence[str] = ()
) -> str:
    """`command` is the one that compared the runs, unless that was the later sweep itself."""
    changes = sorted(changes, key=lambda change: (FIRST_TO_LAST.index(_outcome(change)), change.cell.is_baseline))
    sections = _sections(changes, max_bytes)
    blocks = [*_overview(changes, untested), *sections]
    if left_out := len(changes) - len(sections):
        advice = "`kvharness compare BEFORE_CELL AFTER_CELL --markdown` gives any one's."
        blocks.append(f"{count(left_out, 'more cell')}, without figures here. {advice}")

    commands = {"Before": "", "After": ""}
    for change in changes:
        commands |= {name: side.command for name, side in sides_of(change).items()}
    if command:
        commands["This comparison"] = command
    blocks += ["### Setup", _setup_table(changes[: len(sections)]), commands_block(commands)]
    return "\n\n".join(blocks) + "\n"
