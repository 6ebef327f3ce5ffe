"""From a judged run to the figures that history keeps of it."""

import math

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.evidence import QuestionSet, TimedBatch
from harness.report.entry import CellView
from harness.store.figures import Figures, save_figures
from harness.store.run import RunFolder
from harness.util.files import digest
from harness.util.text import one_line
from harness.verdict.records import Divergence

REASON_CHARS = 300


def record(run: RunFolder, judged: JudgedRun) -> None:
    """Caches the run's figures in its folder, so that history need not judge it again."""
    save_figures(run, run.manifest(), figures_of(judged))


def figures_of(judged: JudgedRun) -> dict[str, Figures]:
    """By cell id. A cell with an injected fault has none."""
    by_id = {cell.id: cell for cell in judged.cells}
    exams = {id(cell.exam): cell.exam for cell in judged.cells}
    protocols = {key: _exam_facts(exam) for key, exam in exams.items()}
    return {
        cell.id: _figures(cell, by_id[cell.baseline_id or cell.id], protocols[id(cell.exam)], judged.hardware)
        for cell in judged.cells
        if not cell.cell.faulty
    }


def _figures(cell: JudgedCell, baseline: JudgedCell, protocol: dict[str, str], run_hardware: str) -> Figures:
    entry = CellView(cell)
    score, divergence = entry.answers.lead, _divergence(entry)
    # An engine that died before it reported its versions had those of a baseline from the same build.
    same_build = all(getattr(cell.cell, key) == getattr(baseline.cell, key) for key in ("python", "env"))
    borrowed = _versions(baseline) if same_build and cell.result.evidence.geometry is None else {}
    facts = borrowed | _versions(cell) | _engine_facts(entry) | protocol | _load_facts(entry.evidence.timings)
    return Figures(
        status=cell.verdict.status,
        hardware=cell.hardware or run_hardware,
        reason="" if entry.status == "pass" else one_line(entry.reason, REASON_CHARS),
        finished_at=cell.result.finished_at,
        excused=cell.known_failure is not None,
        stopped_early=entry.evidence.stopped_early,
        questions=score.n if score else 0,
        accuracy=score.value if score else None,
        divergence_nats=_finite(divergence.mean_nats) if divergence else None,
        floor_nats=_finite(divergence.floor_mean_nats) if divergence else None,
        ttft_p50_ms=None if entry.timing_mark else _finite(entry.ttft_p50_ms),
        output_tokens_per_s=None if entry.timing_mark else _finite(entry.output_tokens_per_s),
        facts=facts,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _divergence(entry: CellView) -> Divergence | None:
    """From the baseline; a baseline's own is from its noise floor."""
    reference = "noise floor" if entry.judged.is_baseline else "baseline"
    return next((found.divergence for found in entry.comparisons if found.reference == reference), None)


def _known(facts: dict[str, object]) -> dict[str, str]:
    return {name: one_line(str(value)) for name, value in facts.items() if value is not None}


def _versions(cell: JudgedCell) -> dict[str, str]:
    used = CellView(cell).geometry
    return _known(
        {
            "vLLM": used.vllm_version,
            "torch": used.torch_version,
            "driver": cell.result.driver,
            "model revision": used.model_revision,
        }
    )


def _engine_facts(entry: CellView) -> dict[str, str]:
    """What `auto` came to, which a new build may decide otherwise."""
    return _known(
        {
            "runner": entry.geometry.runner,
            "backend used": entry.attention.backend,
            "block size used": entry.attention.block_tokens,
            "kernel block size": entry.attention.kernel_block_tokens,
            "layout used": entry.geometry.layout,
            "dtype used": entry.geometry.dtype,
        }
    )


def _exam_facts(exam: QuestionSet) -> dict[str, str]:
    prompts = digest([exam.stop, [(question.prompt, question.target) for question in exam.questions]])[:6]
    return {
        "exam": f"{len(exam.questions)} questions, {exam.shots}-shot, {exam.min_tokens} to {exam.max_tokens} tokens, "
        f"prompts {prompts}"
    }


def _load_facts(batches: tuple[TimedBatch, ...]) -> dict[str, str]:
    done = [request for batch in batches for request in batch.requests if not request.error]
    if not done:
        return {}
    streams = ",".join(map(str, sorted({batch.concurrency for batch in batches})))
    rounds = max(len(batch.requests) // batch.concurrency for batch in batches)
    tokens_in, tokens_out = max(r.prompt_tokens for r in done), max(r.output_tokens for r in done)
    return {"timing load": f"{streams} streams x {rounds}, {tokens_in} tokens in, {tokens_out} out"}
