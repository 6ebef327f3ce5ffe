"""Reduces a judged run to the figures that history keeps of it."""

import math
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.evidence import QuestionSet, TimedBatch
from harness.report import cells
from harness.report.next_step import diagnose_command
from harness.report.overview import commits_of
from harness.store.figures import Figures, page_path, save_figures, save_page
from harness.store.run import RunFolder
from harness.util.files import digest
from harness.util.text import one_line

REASON_CHARS = 300


def record(run: RunFolder, judged: JudgedRun, report: Path | None = None) -> None:
    """Keeps the run's figures and page in its folder, so that history need not judge it again."""
    manifest = run.manifest()
    page_path(run, manifest).unlink(missing_ok=True)
    save_figures(run, manifest, figures_of(judged))
    if report:
        save_page(run, manifest, (report / "index.html").read_bytes())


def figures_of(judged: JudgedRun) -> dict[str, Figures]:
    """Returns the figures by cell id. A cell with an injected fault has none."""
    by_id = {cell.id: cell for cell in judged.cells}
    protocols = {cell.id: _question_facts(cell.question_set) for cell in judged.cells if cell.is_baseline}
    figures = {}
    for cell in judged.cells:
        baseline = by_id[cell.baseline_id or cell.id]
        if not cell.cell.faulty:
            figures[cell.id] = _figures(cell, baseline, protocols.get(baseline.id, {}), judged.hardware)
    return figures


def _figures(cell: JudgedCell, baseline: JudgedCell, protocol: dict[str, str], run_hardware: str) -> Figures:
    facts = _engine_facts(cell) | protocol | commits_of(cell)
    # An engine that died before it reported its versions had those of a baseline from the same build.
    same_build = (cell.cell.python, cell.cell.env) == (baseline.cell.python, baseline.cell.env)
    if same_build and cell.result.evidence.geometry is None:
        facts = _versions(baseline) | facts
    summary = cells.score_summary(cell)
    score = summary and summary.answers.lead
    comparison = cells.comparison_with(cell, "noise floor" if cell.is_baseline else "baseline")
    divergence = comparison and comparison.divergence
    timing = None if cells.timing_flaw(cell) else cells.timing_summary(cell)
    if tracer := cells.tracer_summary(cell):
        facts["tracer seed"] = str(tracer.trace.seed)
    return Figures(
        status=cell.verdict.status,
        hardware=cell.hardware or run_hardware,
        reason="" if cell.verdict.status == "pass" else one_line(cells.reason_of(cell), REASON_CHARS),
        finished_at=cell.result.finished_at,
        excused=cell.excused or cell.recovered,
        stopped_early=bool(summary and summary.stopped_early),
        questions=score.n if score else 0,
        accuracy=score.value if score else None,
        divergence_nats=_finite(divergence.mean_nats) if divergence else None,
        floor_nats=_finite(divergence.floor_mean_nats) if divergence else None,
        ttft_p50_ms=timing.ttft_ms if timing else None,
        output_tokens_per_s=timing.tokens_per_s if timing else None,
        facts=facts | _load_facts(cell.result.evidence.timings),
        tracer_times_bound=_finite(tracer.times_bound) if tracer else None,
        diagnosable=diagnose_command(cell) is not None,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _known(facts: dict[str, object]) -> dict[str, str]:
    return {name: one_line(str(value)) for name, value in facts.items() if value is not None}


def _versions(cell: JudgedCell) -> dict[str, str]:
    used = cells.geometry_of(cell)
    versions: dict[str, object] = {"vLLM": used.vllm_version, "torch": used.torch_version}
    return _known(versions | {"driver": cell.result.driver, "model revision": used.model_revision})


def _engine_facts(cell: JudgedCell) -> dict[str, str]:
    """Records the versions, and what `auto` came to, which a new build may decide otherwise."""
    used = cells.geometry_of(cell)
    facts: dict[str, object] = {"runner": used.runner, "layout used": used.layout, "dtype used": used.dtype}
    if attention := used.attention:
        facts["backend used"] = attention.backend
        facts["block size used"] = attention.block_tokens
        facts["kernel block size"] = attention.kernel_block_tokens
    return _versions(cell) | _known(facts)


def _question_facts(exam: QuestionSet) -> dict[str, str]:
    asked = [exam.stop, [(question.prompt, question.target) for question in exam.questions]]
    prompts = digest([*asked, *map(str, exam.options.items())])[:6]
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
    tokens_in = max(request.prompt_tokens for request in done)
    tokens_out = max(request.output_tokens for request in done)
    return {"timing load": f"{streams} streams x {rounds}, {tokens_in} tokens in, {tokens_out} out"}
