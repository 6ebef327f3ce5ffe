"""Judges a server that someone else started, against another server or a stored run."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.analysis.twins import is_reference
from harness.client.http import Client
from harness.core.evidence import Completion, Evidence, Geometry, Question, QuestionSet, Sample
from harness.core.settings import AccuracySettings, ProbeSettings
from harness.engine.attach import Attached
from harness.evals.accuracy import Score, is_greedy, prompt_of
from harness.evals.session import EvalWorkload, measure, planned_batches
from harness.evals.tasks import scorer_for
from harness.store.run import CellFolder, RunFolder, is_cell, locate_cell
from harness.util.errors import UsageError
from harness.verdict.divergence import Watch
from harness.verdict.floor import Floor, measure_floor, unmeasured_floor
from harness.verdict.judge import compare, conclude
from harness.verdict.records import Comparison, Rules, Verdict

WITHOUT_MIN_TOKENS = "without min_tokens"
LONGEST_PROMPTS = 8  # By their characters. The one with the most tokens is all but surely among them.


@dataclass(frozen=True)
class ReferenceAnswers:
    workload: EvalWorkload
    evidence: Evidence
    floor: Floor


@dataclass(frozen=True)
class ServerCheck:
    verdict: Verdict
    unused: list[str]  # Detectors, each with the reason.
    uncovered: list[str] = field(default_factory=list)  # Conditions.
    notes: list[str] = field(default_factory=list)


def stored_reference(path: Path, limit: int | None, settings: AccuracySettings) -> ReferenceAnswers:
    """Reads the answers of one stored cell. A run stands for its baseline."""
    if is_cell(path):
        run, entry = locate_cell(path)
        cells = [cell for cell in judge_run(run).cells if cell.id == entry.id]
    else:
        cells = [cell for cell in judge_run(RunFolder(path)).cells if cell.is_baseline]
    if not cells or not cells[0].checks.evaluation:
        raise UsageError(f"{path} holds only tracers' answers; for those, use `kvharness verify --url`")
    if len(cells) > 1:
        folders = ", ".join(str(cell.directory) for cell in cells)
        raise UsageError(f"{path} has several baselines; name one: {folders}")
    cell = cells[0]
    if not is_reference(cell):
        state = f"{cell.verdict.status}, fault={cell.cell.fault}"
        raise UsageError(f"{cell.directory} is no healthy reference ({state})")
    question_set = replace(cell.question_set, questions=cell.question_set.questions[:limit])
    evidence = CellFolder(cell.directory).load().evidence
    probes = ProbeSettings(enabled=bool(evidence.waves))
    workload = EvalWorkload(question_set, scorer_for(question_set), settings, probes)
    return ReferenceAnswers(workload, evidence, cell.floor or unmeasured_floor(evidence))


async def _longest_prompt_tokens(server: Attached, question_set: QuestionSet) -> int:
    """Returns 0 if the server cannot count tokens."""
    by_length = sorted(question_set.questions, key=lambda question: len(question.prompt))
    tokens = 0
    async with Client(server.endpoint) as client:
        for question in by_length[-LONGEST_PROMPTS:]:
            prompt, template_fields = prompt_of(question_set, question)
            tokens = max(tokens, len(await client.tokenize(prompt, **template_fields)))
    return tokens


def check_fit(server: Attached, question_set: QuestionSet) -> None:
    """Refuses questions that this server could not take."""
    url = server.endpoint.url
    if server.endpoint.chat_only and not question_set.apply_chat_template:
        raise UsageError(f"{url} offers only chat; give it a reference that was swept with accuracy=chat")
    limit = server.max_model_tokens
    if limit is None:
        return
    prompt_tokens = asyncio.run(_longest_prompt_tokens(server, question_set))
    if max(prompt_tokens, 1) + question_set.max_tokens > limit:
        prompt = f"a prompt of {prompt_tokens:,}" if prompt_tokens else "a prompt"
        raise UsageError(
            f"{url} has a limit of {limit:,} tokens (max_model_len={limit}), too few for {prompt} and an "
            f"answer of {question_set.max_tokens:,}. Raise that limit, or lower --max-tokens"
        )


def _ask(server: Attached, workload: EvalWorkload, watch: Watch | None = None) -> Evidence:
    geometry = Geometry(max_model_tokens=workload.context_tokens or server.max_model_tokens)
    return asyncio.run(measure(server.endpoint, geometry, workload, watch or (lambda _: False)))


def live_reference(server: Attached, second: Attached | None, workload: EvalWorkload) -> ReferenceAnswers:
    """Asks the reference. `second` is another healthy server, which gives the noise floor."""
    evidence = _ask(server, workload)
    other = _ask(second, workload.for_floor(evidence)) if second else None
    return ReferenceAnswers(workload, evidence, measure_floor(evidence, other))


def _unpair_if_empty(score: Score, question: Question, completion: Completion) -> Sample:
    sample = score(question, completion)
    return sample if completion.generated else replace(sample, prompt_hash=WITHOUT_MIN_TOKENS)


def _untested_lengths(server: Attached, evidence: Evidence) -> str:
    longest = 0
    for completion in evidence.completions:
        if completion.prompt_tokens and not completion.error:
            longest = max(longest, completion.prompt_tokens + completion.output_tokens)
    stated = f"takes {server.max_model_tokens:,}" if server.max_model_tokens else "states no limit"
    if not longest:
        return f"long contexts: the server counted no prompt's tokens, and {stated}"
    return f"contexts beyond {longest:,} tokens, the longest that was tested: the server {stated}"


def _uncovered(evidence: Evidence) -> list[str]:
    if not evidence.conditions:
        return ["all conditions: no probe was sent"]
    return [f"{condition.name}: {condition.detail}" for condition in evidence.uncovered]


def _notes(evidence: Evidence, reference: Evidence) -> list[str]:
    notes = []
    for side, samples in (("the server's", evidence.samples), ("the reference's", reference.samples)):
        if unfinished := sum(sample.completion.ended_in_reasoning for sample in samples):
            answers = f"{unfinished} of {side} {len(samples)} answers"
            notes.append(f"{answers} never left their reasoning, and count as wrong")
    return notes


def _unused_detectors(server: Attached, reference: ReferenceAnswers, comparison: Comparison) -> list[str]:
    unused = []
    if not is_greedy(reference.workload.question_set.sampling):
        unused.append("divergence on the questions: their answers are not greedy")
    if server.endpoint.chat_only:
        unused.append("probes: they need /v1/completions")
    elif not reference.evidence.waves:
        unused.append("probes: the reference answered none; a stored run has them with probes.enabled=true")
    if comparison.divergence is None:
        unused.append("divergence and probes: they need top logprobs from both sides, whose labels can be matched")
    elif not reference.floor.peaks:
        ceiling = reference.floor.ceiling_nats
        unused.append(f"noise floor: none measured (see --floor), so only {ceiling:g} nats raise an alarm")
    return unused


def judge_server(server: Attached, reference: ReferenceAnswers, rules: Rules, early_stop: bool) -> ServerCheck:
    """Asks the server what the reference was asked, and compares the answers."""
    unused = ["speed: other traffic on the server cannot be ruled out"]
    if failures := reference.evidence.failures:
        return ServerCheck(Verdict("error", f"the reference failed: {failures[0]}"), unused)
    batches = planned_batches(reference.evidence)
    probes = replace(reference.workload.probes, enabled=bool(batches))
    workload = replace(reference.workload, batches=batches, probes=probes)
    if workload.question_set.min_tokens and not server.endpoint.vllm:
        unused.append("min_tokens: only vLLM takes it, so this server's empty answers are left unpaired")
        workload = replace(workload, score=partial(_unpair_if_empty, workload.score))
    watch = Watch(reference.evidence, reference.floor, rules) if early_stop else None
    evidence = _ask(server, workload, watch)
    comparison = compare("against", reference.evidence, evidence, reference.floor, rules)
    has_unpaired = any(sample.prompt_hash == WITHOUT_MIN_TOKENS for sample in evidence.samples)
    if comparison.status == "pass" and has_unpaired:
        reason = "it gave empty answers that min_tokens spared the reference; sweep with accuracy.min_tokens=0"
        comparison = comparison.inconclusive(reason)
    unused += _unused_detectors(server, reference, comparison)
    uncovered = [*_uncovered(evidence), _untested_lengths(server, evidence)]
    return ServerCheck(conclude([comparison]), unused, uncovered, _notes(evidence, reference.evidence))
