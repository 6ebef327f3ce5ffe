"""One cell's part of the block for a pull request: its verdicts, tracer, scores, speed and `vllm serve` command."""

from harness.analysis.before_after import Change, checks_not_repeated
from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import tracer_comparison
from harness.analysis.scores import tally
from harness.analysis.totals import totals_of
from harness.evals.task_lookup import METRIC
from harness.report.lm_eval_table import ScoreRow, paired_table, score_table
from harness.report.markdown_text import as_text, bullets, grid, shell_block, table_row
from harness.util.text import GLYPHS, MISSING, count, number

MAX_COMMAND_CHARS = 2000
SPEED_FIGURES = {"ttft_p50_ms": "TTFT p50, ms", "tpot_p50_ms": "TPOT p50, ms", "output_tokens_per_s": "output tokens/s"}


def sides_of(change: Change) -> dict[str, JudgedCell]:
    """Those that exist, by their name."""
    sides = {"Before": change.before, "After": change.after}
    return {name: side for name, side in sides.items() if side}


def standing(side: JudgedCell | None, fixed: bool = False) -> str:
    if side is None:
        return "no such cell"
    status = side.verdict.status
    words = [f"{GLYPHS[status]} {status}"]
    if fixed:
        words.append("fixed")
    if side.cell.faulty:
        words.append(f"injected fault: {side.cell.fault}")
    return ", ".join(words)


def commands_block(commands: dict[str, str]) -> str:
    """Each under a comment with its name, which has to be ours. A command that several share stands once."""
    names: dict[str, list[str]] = {}
    for name, command in commands.items():
        names.setdefault(command, []).append(name)
    lines = []
    for command, users in names.items():
        comment = " and ".join(users).capitalize()
        if not command:
            lines.append(f"# {comment}: no command is stored")
        elif len(command) > MAX_COMMAND_CHARS:
            lines.append(f"# {comment}: over {MAX_COMMAND_CHARS:,} characters; it is stored with the run")
        else:
            lines += [f"# {comment}", command]
    return shell_block("\n".join(lines))


def _tracer_outcome(side: JudgedCell) -> tuple[str, str]:
    """The status and the reason."""
    tracer = side.tracer
    if tracer is None:
        return "not run", "the sweep had no tracers"
    comparison = tracer_comparison(tracer)
    return comparison.status, comparison.reason


def _verdict_lines(change: Change) -> list[str]:
    verdicts = []
    tracers = []
    for name, side in sides_of(change).items():
        status, tracer_reason = _tracer_outcome(side)
        tracers.append(f"Tracer {name.lower()}: {status}: {tracer_reason}")
        reason = "by its tracer" if side.verdict.reason.endswith(tracer_reason) else side.verdict.reason
        verdicts.append(f"{name}: {standing(side)}: {reason}")
    return verdicts + tracers


def _caveats(change: Change) -> list[str]:
    if not (change.before and change.after):
        return [f"The run {'after' if change.before else 'before'} the change has no such cell."]
    before = change.before
    after = change.after
    caveats = []
    if before.broken or before.cell.faulty:
        caveats.append("Before gives figures but is no reference: the verdict after rests on that run's own checks.")
    if change.verdict.status == "pass" and (checks := checks_not_repeated(after)):
        caveats.append(f"Not shown to be fixed: what caught it before was not repeated ({', '.join(checks)}).")
    if change.is_one_measurement:
        caveats.append("Both sides are one stored measurement.")
    elif change.fixed and _ran_the_same(before, after):
        caveats.append("Both sides recorded the same code and command, so the failure may come and go.")
    return caveats


def _ran_the_same(before: JudgedCell, after: JudgedCell) -> bool:
    sources = before.result.sources
    is_clean = bool(sources) and not any(source.dirty or (source.name and not source.commit) for source in sources)
    return is_clean and sources == after.result.sources and before.result.command == after.result.command


def _scores(name: str, side: JudgedCell, questions: int) -> list[str]:
    exam = side.exam
    evidence = side.result.evidence
    answers = tally(evidence.samples)
    caption = f"**{name}**: {answers.n:,} of {count(questions, 'question')} answered"
    if answers.failed:
        caption += f", {count(answers.failed, 'request')} failed"
    if evidence.stopped_early:
        caption += "; stopped at its first alarm, which may overstate a loss (`early_stop=false` asks them all)"
    if not answers.scores:
        return [f"{caption}, so there is no score."]
    rows = []
    for score in answers.scores.values():
        row = ScoreRow(exam.dataset, exam.task_version, score.filter, str(exam.shots), METRIC, score.value, score.n)
        rows.append(row)
    return [f"{caption}.", score_table(rows)]


def _accuracy(change: Change) -> list[str]:
    blocks = []
    for name, side in sides_of(change).items():
        blocks += _scores(name, side, change.questions_asked(side))
    if paired := change.paired_scores():
        table = paired_table((score.filter, score) for score in paired)
        return [*blocks, "**Paired**, over the questions that both sides answered:", table]
    return [*blocks, "No paired difference: no question was answered from the same prompt on both sides."]


def _timing_note(name: str, side: JudgedCell) -> str:
    evidence = side.result.evidence
    totals = totals_of(evidence)
    if not totals.speed:
        if evidence.stopped_early:
            return f"{name} was not timed: it stopped early."
        if side.result.state != "measured":
            return f"{name} was not timed: it did not finish."
        return f"{name} was not timed."
    request = next(request for batch in evidence.timings for request in batch.requests if not request.error)
    note = f"{name}: {request.prompt_tokens:,} tokens in and {request.output_tokens:,} out"
    if side.reused:
        note += "; reused from an earlier sweep"
    if totals.disturbance:
        return f"{note}; disturbed, so it shows nothing: {totals.disturbance}."
    if not totals.timing_checked:
        return f"{note}; what else used the machine is not known."
    return f"{note}."


def _speed(change: Change) -> list[str]:
    rows = []
    for name, side in sides_of(change).items():
        totals = totals_of(side.result.evidence)
        marks = ["disturbed"] * bool(totals.disturbance) + ["reused"] * side.reused
        label = ", ".join([name.lower(), *marks])
        for concurrency, figures in totals.speed.items():
            values = [number(figures[key]) if key in figures else MISSING for key in SPEED_FIGURES]
            rows.append((concurrency, table_row([str(concurrency), label, *values])))
    rows.sort(key=lambda row: row[0])
    notes = [_timing_note(name, side) for name, side in sides_of(change).items()]
    if rows and len({side.hardware for side in sides_of(change).values()}) > 1:
        notes.append("The two sides ran on different hardware, so their speeds cannot be compared.")
    table = [grid(["concurrency", "side", *SPEED_FIGURES.values()], [row for _, row in rows])] if rows else []
    return [*table, bullets(notes)]


def change_section(change: Change) -> str:
    outcome = "fixed" if change.fixed else change.verdict.status
    blocks = [f"### {as_text(change.cell.id)}: {outcome}", bullets([*_verdict_lines(change), *_caveats(change)], 700)]
    if not change.cell.checks.evaluation:
        blocks.append("No scores or timings: only the tracer was served. `kvharness sweep` measures them.")
    else:
        blocks += [*_accuracy(change), *_speed(change)]
    blocks.append(commands_block({name: side.result.command for name, side in sides_of(change).items()}))
    return "\n\n".join(blocks)
