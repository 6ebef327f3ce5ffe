"""What an inconclusive cell lacks, and the settings that supply it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.analysis.judged_run import JudgedRun
from harness.core.faults import FAULTS
from harness.core.settings import BUILTIN, GSM8K
from harness.report.entry import CellView
from harness.report.rerun import key_of
from harness.verdict.records import Comparison

FLOOR_QUESTIONS = 32  # The noise-floor engine answers no more.
DATASET_QUESTIONS = {GSM8K: 1319, BUILTIN: 1000}
# Over margin², about the questions that rule out a drop of that many points when 4% of the answers flip.
QUESTIONS_AT_ONE_POINT = 4096
ENOUGH_TO_KNOW_THE_SCORE = 256


@dataclass(frozen=True)
class Remedy:
    """`settings` are overrides to add to the command. `dropped` is a key to take out, with all keys under it."""

    advice: str
    settings: tuple[str, ...] = ()
    dropped: str | None = None

    def applied_to(self, overrides: Sequence[str]) -> list[str]:
        replaced = {key_of(setting) for setting in self.settings}
        kept = [line for line in overrides if key_of(line) not in replaced]
        kept = [line for line in kept if key_of(line).partition(".")[0] != self.dropped]
        return [*kept, *self.settings]


MEASURE_AGAIN = Remedy("The cell's answers are incomplete. Measure it again.")
SUPPORTED_CELL = Remedy(
    "No cell beside the baseline was tested. Sweep one that leaves the choices to vLLM.",
    (
        "backend=auto",
        "block_size=auto",
        "block_policy=stock",
        "padding=none",
        "layout=auto",
        "allocator=integrated",
        "fault=none",
    ),
)


def remedy_for(view: CellView, run: JudgedRun) -> Remedy:
    if view.judged.canary:
        return _missed_canary(view)
    if view.tracer_comparison and view.tracer_comparison.status == "inconclusive":
        return Remedy("The tracer had too few steps to check. Allow longer contexts.", ("engine.max_model_len=2048",))
    comparison = next((each for each in view.comparisons if each.status == "inconclusive"), None)
    if comparison is None and any(proof.active is False for proof in view.judged.proofs):
        advice = "A feature did nothing. The tracer brings it about, if this backend and model can use it."
        return Remedy(advice, ("tracer.enabled=true",))
    if comparison is None or comparison.lacks is None:
        return MEASURE_AGAIN
    if comparison.reference in ("against", "anchor"):
        return _earlier_run(view, comparison, run)
    return _this_run(view, comparison, run)


def _this_run(view: CellView, comparison: Comparison, run: JudgedRun) -> Remedy:
    if comparison.lacks == "tiebreak" and comparison.reference == "noise floor":
        advice = "The baseline and the noise-floor engine disagree. Let transformers say whether the baseline is right."
        return Remedy(advice, ("transformers_reference=true",))
    if comparison.lacks == "floor" or (comparison.lacks, comparison.reference) == ("reference", "noise floor"):
        return _other_floor(view)
    if comparison.lacks in ("reference", "tiebreak"):
        return Remedy(
            f"The reference ({comparison.reference}) gave no usable answers. Read its log, then measure again."
        )

    asked = len(view.judged.exam.questions)
    if comparison.lacks == "text" and _questions_with_logprobs(view) < asked:
        advice = "Answers differ where no logprobs were taken. Take them for every question."
        return Remedy(advice, (f"accuracy.logprob_questions={asked}",))
    if comparison.lacks == "logprobs" and (remedy := _more_logprobs(view)):
        if run.rules.require_accuracy:
            scores = _more_questions(view, comparison, run)
            other_settings = [setting for setting in remedy.settings if key_of(setting) != "limit"]
            return Remedy(f"{remedy.advice} {scores.advice}", (*other_settings, *scores.settings))
        return remedy
    return _more_questions(view, comparison, run)


def _earlier_run(view: CellView, comparison: Comparison, run: JudgedRun) -> Remedy:
    """No command is given for that run: from here, it might measure the build under test."""
    place = run.against if comparison.reference == "against" else run.anchor
    again = f"First measure {place} again on its own build"
    if comparison.lacks == "floor":
        return Remedy(f"That run has no noise floor. {again}, with one. Then run this.")
    if comparison.lacks == "reference" or (comparison.lacks == "logprobs" and not _more_logprobs(view)):
        return Remedy(f"The two runs share too few usable answers. {again}, with this run's settings. Then run this.")
    remedy = _this_run(view, comparison, run)
    return replace(remedy, advice=f"{remedy.advice} {again}, with {' '.join(remedy.settings)}. Then run this.")


def _questions_with_logprobs(view: CellView) -> int:
    return sum(bool(sample.completion.steps) for sample in view.evidence.samples)


def _more_logprobs(view: CellView) -> Remedy | None:
    """None if the cell already has all the prompts that the noise floor can cover."""
    if not view.evidence.waves:
        return Remedy(
            "Too few logprobs were compared. Turn on the probes, which supply them.", ("probes.enabled=true",)
        )
    asked = len(view.judged.exam.questions)
    settings = []
    if asked < FLOOR_QUESTIONS and not _asked_all(view):
        settings.append(f"limit={FLOOR_QUESTIONS}")
    if _questions_with_logprobs(view) < min(asked, FLOOR_QUESTIONS):
        settings.append(f"accuracy.logprob_questions={FLOOR_QUESTIONS}")
    return (
        Remedy("Too few logprobs were compared. Take them for more questions.", tuple(settings)) if settings else None
    )


def _asked_all(view: CellView) -> bool:
    """Whether the dataset is known to have no more questions."""
    question_set = view.judged.exam
    asked = len(question_set.questions)
    if question_set.dataset in DATASET_QUESTIONS:
        return asked >= DATASET_QUESTIONS[question_set.dataset]
    limits = [line.partition("=")[2].lower() for line in view.judged.overrides if key_of(line) == "limit"]
    if not limits:
        return view.judged.cell.platform == "gpu"  # Only a CPU has a default limit.
    return limits[-1] == "null" or (limits[-1].isdecimal() and int(limits[-1]) > asked)


def _more_questions(view: CellView, comparison: Comparison, run: JudgedRun) -> Remedy:
    question_set = view.judged.exam
    asked = len(question_set.questions)
    score_is_known = asked >= ENOUGH_TO_KNOW_THE_SCORE or _asked_all(view)
    if run.rules.require_accuracy and score_is_known and not any(score.has_power for score in comparison.scores):
        advice = "This model scores too low for an accuracy test. Choose a stronger one, or accept a pass on logprobs."
        return Remedy(advice, ("require=any",))
    if _asked_all(view):
        advice = "Every question was asked, and that did not settle it. Ask them with other prompts, or widen margin=."
        return Remedy(advice, (f"accuracy.shots={question_set.shots + 1}",))
    limit = max(4 * asked, math.ceil(QUESTIONS_AT_ONE_POINT / run.rules.margin_points**2))
    limit = min(limit, DATASET_QUESTIONS.get(question_set.dataset, limit))
    return Remedy("Too few questions were asked to settle the score. Ask more.", (f"limit={limit}",))


def _other_floor(view: CellView) -> Remedy:
    if any(key_of(line).partition(".")[0] == "floor" for line in view.judged.overrides):
        return Remedy("The engine chosen with floor.* gave no noise floor. Use the default one.", dropped="floor")
    if view.judged.cell.platform == "gpu":
        advice = "The default engine gave no noise floor. Take it from another kernel."
        return Remedy(advice, ("floor.backend=FLEX_ATTENTION",))
    return Remedy("The noise-floor engine gave no floor. Read its log in the run's references/, then measure again.")


def _missed_canary(view: CellView) -> Remedy:
    if view.scored and not view.trace and (remedy := _more_logprobs(view)):
        return replace(remedy, advice=f"The canary was missed. {remedy.advice}")
    other = next(fault for fault in FAULTS if fault != view.judged.cell.fault)
    return Remedy("The canary's fault does not show with this model and engine. Try another.", (f"canary={other}",))
