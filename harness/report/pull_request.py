"""Writes the block for a pull request: cells before and after a change, with their code and commands."""

from collections import Counter
from collections.abc import Sequence

from harness.analysis.earlier_run import CellChange, checks_not_repeated
from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import tracer_comparison
from harness.core.source import Source
from harness.evals.tasks import METRIC
from harness.report.cells import geometry_of, ratio_text, speed_changes
from harness.report.lm_eval_block import ScoreRow, paired_table, score_table
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.report.overview import emulation
from harness.util.text import GLYPHS, count, number
from harness.verdict.records import worst

MAX_ROWS = 40
MAX_SECTIONS_BYTES = 45_000  # GitHub takes 65,536 characters.
MAX_COMMAND_CHARS = 2000
COMMIT_CHARS = 12
NOT_RECORDED = "not recorded"
FIRST_TO_LAST = ("regression", "error", "fixed", "inconclusive", "pass", "unsupported")
CHECKOUTS = {True: "dirty", False: "clean", None: "local changes unknown"}
SPEEDS = {"ttft_p50_ms": "TTFT p50, ms", "tpot_p50_ms": "TPOT p50, ms", "output_tokens_per_s": "output tokens/s"}


def pull_request_block(
    changes: Sequence[CellChange], command: str = "", max_bytes: int = MAX_SECTIONS_BYTES, untested: Sequence[str] = ()
) -> str:
    """Gives figures for as many changes as fit. `command` is the one that compared the runs."""
    changes = sorted(changes, key=lambda change: (FIRST_TO_LAST.index(_outcome(change)), change.cell.is_baseline))
    sections: list[str] = []
    for change in changes:
        section = _section(change)
        max_bytes -= len(section.encode())
        if sections and max_bytes < 0:
            break
        sections.append(section)
    blocks = [*_overview(changes, untested), *sections]
    if left_out := len(changes) - len(sections):
        advice = "`kvharness compare BEFORE_CELL AFTER_CELL --markdown` gives any one's."
        blocks.append(f"{count(left_out, 'more cell')}, without figures here. {advice}")

    commands = {"Before": "", "After": ""}
    for change in changes:
        commands |= {name: side.command for name, side in _sides(change).items()}
    if command:
        commands["This comparison"] = command
    blocks += ["### Setup", _setup_table(changes[: len(sections)]), _commands_block(commands)]
    return "\n\n".join(blocks) + "\n"


def _sides(change: CellChange) -> dict[str, JudgedCell]:
    sides = {"Before": change.before, "After": change.after}
    return {name: side for name, side in sides.items() if side}


def _outcome(change: CellChange) -> str:
    return "fixed" if change.fixed else change.verdict.status


def _status(side: JudgedCell | None, fixed: bool = False) -> str:
    if side is None:
        return "no such cell"
    text = f"{GLYPHS[side.verdict.status]} {side.verdict.status}"
    if fixed:
        text += ", fixed"
    if side.cell.faulty:
        text += f", injected fault: {side.cell.fault}"
    return text


def _overview(changes: Sequence[CellChange], untested: Sequence[str]) -> list[str]:
    tally = ", ".join(f"{cells} {outcome}" for outcome, cells in Counter(map(_outcome, changes)).items())
    rows = []
    for change in changes[:MAX_ROWS]:
        rows.append(table_row([change.cell.id, _status(change.before), _status(change.after, change.fixed)], 120))
    statuses = [change.verdict.status for change in changes]
    blocks = [grid(["cell", "before", "after"], rows)]
    if untested:
        statuses.append("inconclusive")
        blocks.append(bullets([f"Not tested: {sentence}" for sentence in untested]))
    return [f"## {GLYPHS[worst(statuses)]} kvharness, before and after: {tally}", *blocks]


def _section(change: CellChange) -> str:
    sides = _sides(change)
    lines = []
    for name, side in sides.items():
        lines += _verdict_lines(name, side)
    lines += [*_caveats(change), *emulation(list(sides.values()))]
    blocks = [f"### {as_text(change.cell.id)}: {_outcome(change)}", bullets(lines, 700)]
    if change.cell.checks.evaluation:
        blocks += [*_accuracy(change), *_speed_ratios(change), *_speed(sides)]
    else:
        blocks.append("No scores or timings: only the tracer was served. `kvharness sweep` measures them.")
    blocks.append(_commands_block({name: side.result.command for name, side in sides.items()}))
    return "\n\n".join(blocks)


def _verdict_lines(name: str, side: JudgedCell) -> list[str]:
    reason = side.verdict.reason
    of_tracer = "not run: the sweep had no tracers"
    if side.tracer:
        comparison = tracer_comparison(side.tracer)
        of_tracer = f"{comparison.status}: {comparison.reason}"
        if comparison.status == side.verdict.status == "regression":
            reason = "by its tracer"
    return [f"{name}: {_status(side)}: {reason}", f"Tracer {name.lower()}: {of_tracer}"]


def _caveats(change: CellChange) -> list[str]:
    before = change.before
    after = change.after
    if not (before and after):
        return [f"The run {'after' if before else 'before'} the change has no such cell."]
    caveats = []
    if before.broken or before.cell.faulty:
        caveats.append("Before gives figures but is no reference: the verdict after rests on that run's own checks.")
    if change.verdict.status == "pass" and (checks := checks_not_repeated(after)):
        caveats.append(f"Not shown to be fixed: what caught it before was not repeated ({', '.join(checks)}).")
    if change.is_one_measurement:
        caveats.append("Both sides are one stored measurement.")
    return caveats


def _accuracy(change: CellChange) -> list[str]:
    blocks = []
    for name, side in _sides(change).items():
        answers = side.totals.answers
        caption = f"**{name}**: {answers.n:,} of {count(change.questions_asked(side), 'question')} answered"
        if answers.failed:
            caption += f", {count(answers.failed, 'request')} failed"
        if side.result.evidence.stopped_early:
            caption += "; stopped at its first alarm, which may overstate a loss (`early_stop=false` asks them all)"
        asked = side.question_set
        rows = []
        for each in answers.scores.values():
            rows.append(
                ScoreRow(asked.dataset, asked.task_version, each.filter, str(asked.shots), METRIC, each.value, each.n)
            )
        blocks += [f"{caption}.", score_table(rows)] if rows else [f"{caption}, so there is no score."]
    if paired := change.paired_scores():
        table = paired_table((score.filter, score) for score in paired)
        return [*blocks, "**Paired**, over the questions that both sides answered:", table]
    return [*blocks, "No paired difference: no question was answered from the same prompt on both sides."]


def _speed_ratios(change: CellChange) -> list[str]:
    """Gives the ratios of two sides that were timed together."""
    rows = []
    for speed in speed_changes(change.cell, None, "against"):
        if speed.paired:
            metric = "TTFT" if speed.metric == "ttft" else "output tokens/s"
            rows.append(table_row([str(speed.concurrency), metric, f"{ratio_text(speed)} {speed.direction}".strip()]))
    if not rows:
        return []
    return [grid(["concurrency", "timed together", "after over before (95%)"], rows)]


def _speed(sides: dict[str, JudgedCell]) -> list[str]:
    rows = []
    for name, side in sides.items():
        label = name.lower()
        if side.totals.disturbance:
            label += ", disturbed"
        if side.reused:
            label += ", reused"
        for concurrency, figures in side.totals.speed.items():
            rows.append([str(concurrency), label, *(number(figures.get(key)) for key in SPEEDS)])
    rows.sort(key=lambda row: int(row[0]))
    notes = [_timing_note(name, side) for name, side in sides.items()]
    if not rows:
        return [bullets(notes)]
    if len({side.hardware for side in sides.values()}) > 1:
        notes.append("The two sides ran on different hardware, so their speeds cannot be compared.")
    return [grid(["concurrency", "side", *SPEEDS.values()], list(map(table_row, rows))), bullets(notes)]


def _timing_note(name: str, side: JudgedCell) -> str:
    if not side.totals.speed:
        return f"{name} was not timed{': it stopped early' * side.result.evidence.stopped_early}."
    if side.totals.disturbance:
        return f"{name} was disturbed, so it shows nothing: {side.totals.disturbance}."
    return "" if side.totals.timing_checked else f"{name}: what else used the machine is not known."


def _setup_table(changes: Sequence[CellChange]) -> str:
    """Tabulates what each side ran on. Where the cells of a side differ, it lists each value."""
    values: dict[str, dict[str, list[str]]] = {}
    for change in changes:
        for side_name, side in _sides(change).items():
            for fact, value in _setup(side).items():
                stated = values.setdefault(fact, {"Before": [], "After": []})[side_name]
                if value and value not in stated:
                    stated.append(value)
    rows = []
    for fact, by_side in values.items():
        rows.append(table_row([fact, *("; ".join(stated) or NOT_RECORDED for stated in by_side.values())]))
    return grid(["", "before", "after"], rows[:MAX_ROWS])


def _setup(side: JudgedCell) -> dict[str, str | None]:
    geometry = geometry_of(side)
    model = side.cell.model
    if not side.checks.evaluation:
        model = f"the tracer of {model}"
    elif geometry.model_revision:
        model += f", revision {geometry.model_revision[:COMMIT_CHARS]}"
    facts = {
        "hardware": side.hardware,
        "model": model if side.result.evidence.geometry else None,
        "vLLM": geometry.vllm_version and f"{geometry.vllm_version}, commit {NOT_RECORDED}",
        "torch": geometry.torch_version,
    }
    if side.result.driver:
        facts["GPU driver"] = side.result.driver
    for source in side.result.sources:
        facts[f"{source.role} {source.name}".strip()] = _source_text(source)
    return facts


def _source_text(source: Source) -> str:
    commit = ""
    if source.commit:
        commit = f"commit {source.commit[:COMMIT_CHARS]} ({CHECKOUTS[source.dirty]})"
    elif source.name or source.role == "vLLM":
        commit = "no git commit"
    return ", ".join(filter(None, (source.version, commit)))


def _commands_block(commands: dict[str, str]) -> str:
    """Writes each distinct command once, under a comment. The names have to be ours, not foreign text."""
    users: dict[str, list[str]] = {}
    for name, command in commands.items():
        users.setdefault(command, []).append(name)
    lines = []
    for command, names in users.items():
        comment = " and ".join(names).capitalize()
        if not command:
            lines.append(f"# {comment}: no command is stored")
        elif len(command) > MAX_COMMAND_CHARS:
            lines.append(f"# {comment}: over {MAX_COMMAND_CHARS:,} characters; it is stored with the run")
        else:
            lines += [f"# {comment}", command]
    return shell_block("\n".join(lines))
