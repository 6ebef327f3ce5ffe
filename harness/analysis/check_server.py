"""A verdict on a server that someone else started, against another server or a stored run."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.client.http import Client
from harness.core.evidence import BEYOND_WINDOW, Completion, Evidence, Geometry, Question, QuestionSet, Sample
from harness.core.settings import AccuracySettings
from harness.engine.attach import Attached
from harness.evals.accuracy import Score, is_greedy, prompt_of
from harness.evals.session import Workload, measure, planned_waves
from harness.evals.tasks import scorer_for
from harness.store.run import RunFolder, locate_cell
from harness.util.errors import UsageError
from harness.verdict.floor import Floor, measure_floor, unmeasured_floor
from harness.verdict.judge import compare, conclude
from harness.verdict.records import Rules, Verdict
from harness.verdict.stopping import Watch

WITHOUT_MIN_TOKENS = "without min_tokens"
LONGEST_PROMPTS = 8  # By their characters. The one with the most tokens is all but surely among them.


@dataclass(frozen=True)
class Reference:
    workload: Workload
    evidence: Evidence
    floor: Floor


def stored_reference(path: Path, limit: int | None, settings: AccuracySettings) -> Reference:
    """A run stands for its baseline. One of its cells can be named by its folder."""
    if (path / "cell.json").exists():
        run, _ = locate_cell(path)
        cells = [cell for cell in judge_run(run).cells if cell.id == path.resolve().name]
    else:
        cells = [cell for cell in judge_run(RunFolder(path)).cells if cell.is_baseline]
    if not cells or cells[0].tracer_only:
        raise UsageError(f"{path} holds only tracers' answers; for those, use `kvharness verify --url`")
    if len(cells) > 1:
        raise UsageError(f"{path} has several baselines; name one: {', '.join(str(c.directory) for c in cells)}")
    judged = cells[0]
    if judged.cell.faulty or judged.missing or judged.verdict.status not in ("pass", "inconclusive"):
        raise UsageError(
            f"{judged.directory} is no healthy reference ({judged.verdict.status}, fault={judged.cell.fault})"
        )
    question_set = replace(judged.exam, questions=judged.exam.questions[:limit])
    workload = Workload(question_set, scorer_for(question_set), settings)
    evidence = judged.result.evidence
    return Reference(workload, evidence, judged.floor or unmeasured_floor(evidence))


async def _longest_prompt_tokens(server: Attached, exam: QuestionSet) -> int:
    """0 if the server cannot count them."""
    by_length = sorted(exam.questions, key=lambda question: len(question.prompt))
    tokens = 0
    async with Client(server.endpoint) as client:
        for question in by_length[-LONGEST_PROMPTS:]:
            prompt, template_fields = prompt_of(exam, question)
            tokens = max(tokens, len(await client.tokenize(prompt, **template_fields)))
    return tokens


def check_fit(server: Attached, exam: QuestionSet) -> None:
    """Refuses questions that this server could not take."""
    url = server.endpoint.url
    if server.endpoint.chat_only and not exam.apply_chat_template:
        raise UsageError(f"{url} offers only chat; give it a reference that was swept with accuracy=chat")
    limit = server.max_model_tokens
    if limit is None:
        return
    prompt_tokens = asyncio.run(_longest_prompt_tokens(server, exam))
    if max(prompt_tokens, 1) + exam.max_tokens > limit:
        prompt = f"a prompt of {prompt_tokens:,}" if prompt_tokens else "a prompt"
        raise UsageError(
            f"{url} has a limit of {limit:,} tokens (max_model_len={limit}), too few for {prompt} and an answer of "
            f"{exam.max_tokens:,}. Raise that limit, or lower --max-tokens"
        )


def _ask(server: Attached, workload: Workload, watch: Watch | None = None) -> Evidence:
    geometry = Geometry(max_model_tokens=server.max_model_tokens)
    return asyncio.run(measure(server.endpoint, geometry, workload, watch or (lambda _: False)))


def live_reference(server: Attached, second: Attached | None, workload: Workload) -> Reference:
    """`second` is another healthy server that rounds differently. Without it the floor is not measured."""
    evidence = _ask(server, workload)
    other = _ask(second, workload.for_floor(evidence)) if second else None
    return Reference(workload, evidence, measure_floor(evidence, other))


def _unpair_if_empty(score: Score, question: Question, completion: Completion) -> Sample:
    sample = score(question, completion)
    return sample if completion.generated else replace(sample, prompt_hash=WITHOUT_MIN_TOKENS)


@dataclass(frozen=True)
class Checked:
    verdict: Verdict
    unused: list[str]  # Detectors, each with the reason.
    uncovered: list[str]  # Conditions.
    notes: list[str]


def _uncovered(evidence: Evidence, reference: Evidence) -> list[str]:
    if not evidence.conditions:
        return ["all conditions: no probe was sent"]
    has_window = bool(reference.geometry and reference.geometry.window_tokens)
    conditions = [condition for condition in evidence.uncovered if has_window or condition.name != BEYOND_WINDOW]
    return [f"{condition.name}: {condition.detail}" for condition in conditions]


def _notes(evidence: Evidence, reference: Evidence) -> list[str]:
    notes = []
    if evidence.conditions and not (reference.geometry and reference.geometry.groups):
        notes.append("a server does not say whether its model has a sliding window, so no probe was aimed at one")
    for side, samples in (("the server's", evidence.samples), ("the reference's", reference.samples)):
        if unfinished := sum(sample.completion.ended_in_reasoning for sample in samples):
            notes.append(
                f"{unfinished} of {side} {len(samples)} answers never left their reasoning, and count as wrong"
            )
    return notes


def judge_server(server: Attached, reference: Reference, rules: Rules, early_stop: bool) -> Checked:
    unused = ["speed: other traffic on the server cannot be ruled out"]
    if reference.evidence.failures:
        return Checked(Verdict("error", f"the reference failed: {reference.evidence.failures[0]}"), unused, [], [])
    waves = planned_waves(reference.evidence)
    workload = replace(reference.workload, waves=waves, probes=replace(reference.workload.probes, enabled=bool(waves)))
    if workload.exam.min_tokens and not server.endpoint.vllm:
        unused.append("min_tokens: only vLLM takes it, so this server's empty answers are left unpaired")
        workload = replace(workload, score=partial(_unpair_if_empty, workload.score))
    evidence = _ask(server, workload, Watch(reference.evidence, reference.floor, rules) if early_stop else None)
    comparison = compare("against", reference.evidence, evidence, reference.floor, rules)
    if comparison.status == "pass" and any(sample.prompt_hash == WITHOUT_MIN_TOKENS for sample in evidence.samples):
        reason = "it gave empty answers that min_tokens spared the reference; sweep with accuracy.min_tokens=0"
        comparison = replace(comparison, status="inconclusive", reason=reason, detectors=(), accuracy_tested=False)
    if not is_greedy(workload.exam.sampling):
        unused.append("divergence on the questions: their answers are not greedy")
    if server.endpoint.chat_only:
        unused.append("probes: they need /v1/completions")
    if comparison.divergence is None:
        unused.append("divergence and probes: they need top logprobs from both sides, whose labels can be matched")
    elif not reference.floor.peaks:
        unused.append(
            f"noise floor: none measured (see --floor), so only {reference.floor.ceiling_nats:g} nats raise an alarm"
        )
    uncovered = _uncovered(evidence, reference.evidence)
    return Checked(conclude([comparison]), unused, uncovered, _notes(evidence, reference.evidence))


def check(
    server: Attached, reference: Reference, rules: Rules, early_stop: bool
) -> tuple[Verdict, list[str], list[str]]:
    """The verdict, the detectors that could not be used, and the conditions that were not covered."""
    checked = judge_server(server, reference, rules, early_stop)
    return checked.verdict, checked.unused, checked.uncovered
