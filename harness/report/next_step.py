"""Chooses the next command: one that diagnoses a failure, or supplies what a verdict lacks."""

import math
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.faults import FAULTS
from harness.core.settings import BUILTIN, GSM8K
from harness.report.cells import TROUBLE, having, trace_of, was_evaluated
from harness.util.text import shell
from harness.verdict.records import Comparison

MAX_NAME_CHARS = 100
FLOOR_QUESTIONS = 32  # The noise-floor engine answers no more.
DATASET_QUESTIONS = {GSM8K: 1319, BUILTIN: 1000}
# Over margin², about the questions that rule out a drop of that many points when 4% of answers flip.
QUESTIONS_AT_ONE_POINT = 4096
ENOUGH_TO_KNOW_THE_SCORE = 256


@dataclass(frozen=True)
class NextStep:
    advice: str
    command: str | None = None


@dataclass(frozen=True)
class Remedy:
    advice: str
    settings: tuple[str, ...] = ()  # Overrides to add to the command.
    dropped: str | None = None  # A key to take out of it, with all keys under it.


TRACER_REMEDIES = {
    "steps": Remedy("Too few steps were checked. Allow longer contexts.", ("engine.max_model_len=2048",)),
    "conditions": Remedy("Draw more requests, so that what is missing can happen.", ("tracer.minutes=2",)),
    "counters": Remedy("Find in the cell's log why its worker reported no steps, then run it again."),
}


def next_step(run: JudgedRun) -> NextStep:
    if run.status == "pass":
        if any(cell.recovered for cell in run.cells):
            return NextStep("Take what passes again off the list of known failures.")
        return NextStep("Nothing to fix.")
    troubled = having(run.cells, *TROUBLE)
    if not troubled and not having(run.cells, "unsupported"):
        return NextStep("Every cell failed as expected. Add one that should pass.")
    if not troubled:
        return NextStep("Remove the cause that the unsupported cells name, or choose other cells.")
    worst = troubled[0]
    if command := diagnose_command(worst):
        return NextStep("Reduce the failure and name its likely cause.", command)
    if run.status != "inconclusive":
        return NextStep("Read the cell's evidence, then run it again.", rerun_command(worst, run))
    remedy = _remedy(worst, run)
    overrides: Sequence[str] = worst.overrides
    if worst.canary or (len(troubled) > 1 and not having(run.cells, "pass")):
        overrides = _typed_overrides(run) or overrides  # No verdict stands, so all cells run again.
    kept = _without(overrides, *map(key_of, remedy.settings))
    kept = [line for line in kept if key_of(line).partition(".")[0] != remedy.dropped]
    command = measure_command([*kept, *remedy.settings], worst.checks.evaluation, rerun_name(run.name))
    return NextStep(remedy.advice, command)


def diagnose_command(cell: JudgedCell) -> str | None:
    """Returns a command for wrong answers or a crash, which are what `diagnose` can reduce."""
    verdict = cell.verdict
    is_wrong = verdict.status == "regression" and set(verdict.detectors) - {"speed", "threshold", "crash"}
    trace = cell.tracer and cell.tracer.trace
    if trace and trace.has_only_wrong_drafts and set(verdict.detectors) <= {"tracer", "speed", "threshold"}:
        return None
    crashed = (cell.tracer and cell.tracer.crashes) or (cell.result.crashes and not cell.is_baseline)
    if is_wrong or (crashed and verdict.status in ("regression", "error")):
        return shell(["kvharness", "diagnose", str(cell.directory)])
    return None


def rerun_command(cell: JudgedCell, run: JudgedRun) -> str:
    return measure_command(cell.overrides, cell.checks.evaluation, rerun_name(run.name))


def measure_command(overrides: Sequence[str], evaluation: bool, name: str) -> str:
    """Writes a command that measures again, into a run of this name."""
    if evaluation:
        kept = _without(overrides, "name", "remeasure")
        return shell(["kvharness", "sweep", *kept, f"name={name}", "remeasure=true"])
    kept = _without(overrides, "name", "remeasure", "dataset")
    return shell(["kvharness", "verify", *kept, f"name={name}"])


def rerun_name(run_name: str) -> str:
    """Turns `night` into `night-rerun`, and that into `night-rerun-2`."""
    stem = run_name or "cell"
    suffix = "-rerun"
    if earlier := re.fullmatch(r"(.+)-rerun(?:-([0-9]{1,6}))?", run_name):
        stem = earlier[1]
        suffix = f"-rerun-{int(earlier[2] or 1) + 1}"
    return stem[: MAX_NAME_CHARS - len(suffix)] + suffix


def key_of(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+~").lower()


def _without(overrides: Sequence[str], *keys: str) -> list[str]:
    return [line for line in overrides if key_of(line) not in keys]


def _typed_overrides(run: JudgedRun) -> list[str]:
    """Returns the arguments of a plain `sweep` or `verify`, and nothing for any other command."""
    with suppress(ValueError):  # shlex cannot read the escapes of control characters.
        _, command, *arguments = shlex.split(run.command)
        if command in ("sweep", "verify") and "--from" not in arguments:
            return arguments
    return []


def _remedy(cell: JudgedCell, run: JudgedRun) -> Remedy:
    """Finds the settings that supply what an inconclusive cell lacks."""
    if cell.canary:
        return _missed_canary(cell)
    undecided = [each for each in cell.verdict.comparisons if each.status == "inconclusive"]
    for comparison in undecided:
        if comparison.lacks in TRACER_REMEDIES:
            return TRACER_REMEDIES[comparison.lacks]
    if not undecided or undecided[0].lacks is None:
        return Remedy("Remove the cause that the cell's reason names, then run it again.")
    if undecided[0].reference in ("against", "anchor"):
        return _earlier_run(cell, undecided[0], run)
    return _this_run(cell, undecided[0], run)


def _this_run(cell: JudgedCell, comparison: Comparison, run: JudgedRun) -> Remedy:
    lacks = comparison.lacks
    of_floor = comparison.reference == "noise floor"
    if lacks == "tiebreak" and of_floor:
        advice = "The baseline and the noise-floor engine disagree. Let transformers decide."
        return Remedy(advice, ("transformers_reference=true",))
    if lacks == "floor" or (lacks == "reference" and of_floor):
        return _other_floor(cell)
    if lacks in ("reference", "tiebreak"):
        return Remedy(f"The reference ({comparison.reference}) is unusable. Read its log.")
    asked = len(cell.question_set.questions)
    if lacks == "text" and _questions_with_logprobs(cell) < asked:
        advice = "Answers differ where no logprobs were taken. Take them for every question."
        return Remedy(advice, (f"accuracy.logprob_questions={asked}",))
    if lacks == "logprobs" and not run.rules.require_accuracy:
        return _more_logprobs(cell) or _more_questions(cell, comparison, run)
    return _more_questions(cell, comparison, run)


def _earlier_run(cell: JudgedCell, comparison: Comparison, run: JudgedRun) -> Remedy:
    """Gives no command for the earlier run: from here, it might measure the build under test."""
    place = run.against if comparison.reference == "against" else run.anchor
    again = f"First measure {place} again on its own build, with"
    if comparison.lacks == "floor":
        return Remedy(f"That run has no noise floor. {again} one.")
    if comparison.lacks == "reference" or (comparison.lacks == "logprobs" and not _more_logprobs(cell)):
        return Remedy(f"The two runs share too few usable answers. {again} this run's settings.")
    remedy = _this_run(cell, comparison, run)
    return replace(remedy, advice=f"{remedy.advice} {again} {' '.join(remedy.settings)}.")


def _questions_with_logprobs(cell: JudgedCell) -> int:
    return sum(bool(sample.completion.steps) for sample in cell.result.evidence.samples)


def _more_logprobs(cell: JudgedCell) -> Remedy | None:
    """Returns None if the cell already has all the prompts that the noise floor can cover."""
    advice = "Too few logprobs were compared."
    if not cell.result.evidence.waves:
        return Remedy(f"{advice} Turn on the probes, which supply them.", ("probes.enabled=true",))
    asked = len(cell.question_set.questions)
    settings: tuple[str, ...] = ()
    if asked < FLOOR_QUESTIONS and not _asked_all(cell):
        settings += (f"limit={FLOOR_QUESTIONS}",)
    if _questions_with_logprobs(cell) < min(asked, FLOOR_QUESTIONS):
        settings += (f"accuracy.logprob_questions={FLOOR_QUESTIONS}",)
    return Remedy(f"{advice} Take them for more questions.", settings) if settings else None


def _asked_all(cell: JudgedCell) -> bool:
    """Says whether the dataset is known to have no more questions."""
    asked = len(cell.question_set.questions)
    if cell.question_set.dataset in DATASET_QUESTIONS:
        return asked >= DATASET_QUESTIONS[cell.question_set.dataset]
    for line in reversed(cell.overrides):
        if key_of(line) == "limit":
            limit = line.partition("=")[2]
            return not limit.isdecimal() or int(limit) > asked
    return cell.cell.platform == "gpu"  # Only a CPU has a default limit.


def _more_questions(cell: JudgedCell, comparison: Comparison, run: JudgedRun) -> Remedy:
    asked = len(cell.question_set.questions)
    score_is_known = asked >= ENOUGH_TO_KNOW_THE_SCORE or _asked_all(cell)
    has_power = any(score.has_power for score in comparison.scores)
    if run.rules.require_accuracy and score_is_known and not has_power:
        advice = "This model scores too low for an accuracy test. Accept a pass on logprobs."
        return Remedy(advice, ("require=any",))
    if _asked_all(cell):
        advice = "All questions did not settle it. Ask them with other prompts, or widen margin=."
        return Remedy(advice, (f"accuracy.shots={cell.question_set.shots + 1}",))
    limit = max(4 * asked, math.ceil(QUESTIONS_AT_ONE_POINT / run.rules.margin_points**2))
    limit = min(limit, DATASET_QUESTIONS.get(cell.question_set.dataset, limit))
    return Remedy("Too few questions were asked to settle the score.", (f"limit={limit}",))


def _other_floor(cell: JudgedCell) -> Remedy:
    if any(key_of(line).partition(".")[0] == "floor" for line in cell.overrides):
        return Remedy("floor.* gave no noise floor. Use the default engine.", dropped="floor")
    if cell.cell.platform == "gpu":
        advice = "The default engine gave no noise floor. Take it from another kernel."
        return Remedy(advice, ("floor.backend=FLEX_ATTENTION",))
    return Remedy("The noise-floor engine gave no floor. Read its log in the run's references/.")


def _missed_canary(cell: JudgedCell) -> Remedy:
    if was_evaluated(cell) and not trace_of(cell) and (remedy := _more_logprobs(cell)):
        return replace(remedy, advice=f"The canary was missed. {remedy.advice}")
    other = next(fault for fault in FAULTS if fault != cell.cell.fault)
    return Remedy("The canary's fault does not show here. Try another.", (f"canary={other}",))
