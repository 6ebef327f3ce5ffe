"""A verdict on a server that someone else started, against another server or a stored run."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.core.evidence import Completion, Evidence, Geometry, Question, Sample
from harness.core.settings import AccuracySettings
from harness.engine.attach import Attached
from harness.measure.accuracy import Score
from harness.measure.session import Workload, measure, planned_waves
from harness.measure.tasks import scorer_for
from harness.store.run import RunFolder, locate_cell
from harness.util.errors import UsageError
from harness.verdict.floor import Floor, measure_floor, unmeasured_floor
from harness.verdict.judge import compare, conclude
from harness.verdict.records import Rules, Verdict
from harness.verdict.stopping import Watch

WITHOUT_MIN_TOKENS = "without min_tokens"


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
    return sample if completion.text else replace(sample, prompt_hash=WITHOUT_MIN_TOKENS)


def check(
    server: Attached, reference: Reference, rules: Rules, early_stop: bool
) -> tuple[Verdict, list[str], list[str]]:
    """The verdict, the detectors that could not be used, and the conditions that were not covered."""
    unused = ["speed: other traffic on the server cannot be ruled out"]
    if reference.evidence.failures:
        return Verdict("error", f"the reference failed: {reference.evidence.failures[0]}"), unused, []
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
    if comparison.divergence is None:
        unused.append("divergence and probes: they need top logprobs from both sides")
    elif not reference.floor.peaks:
        unused.append(
            f"noise floor: none measured (see --floor), so only {reference.floor.ceiling_nats:g} nats raise an alarm"
        )
    uncovered = [f"{condition.name}: {condition.detail}" for condition in evidence.uncovered]
    return conclude([comparison]), unused, uncovered if evidence.conditions else ["all conditions: no probe was sent"]
