"""Reduces a judged run to the figures that history keeps of it."""

import math
from dataclasses import replace
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.evidence import QuestionSet, TimedBatch
from harness.report.cells import comparison_with, geometry_of, reason_of, score_summary, timing_summary, tracer_summary
from harness.report.overview import commits_of
from harness.store.figures import Figures, page_path, save_figures, save_page
from harness.store.run import RunFolder
from harness.util.files import digest
from harness.util.text import one_line

REASON_CHARS = 300


def record(run: RunFolder, judged: JudgedRun, report: Path | None = None) -> None:
    """Keeps the run's figures in its folder, and the page of its `report`, so that history need not judge it again."""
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
    figures = Figures(
        status=cell.verdict.status,
        hardware=cell.hardware or run_hardware,
        reason="" if cell.verdict.status == "pass" else one_line(reason_of(cell), REASON_CHARS),
        finished_at=cell.result.finished_at,
        excused=cell.known_failure is not None and (cell.excused or cell.recovered),
    )
    if summary := score_summary(cell):
        figures = replace(figures, stopped_early=summary.stopped_early)
        facts |= _load_facts(cell.result.evidence.timings)
        if score := summary.answers.lead:
            figures = replace(figures, questions=score.n, accuracy=score.value)
    comparison = comparison_with(cell, "noise floor" if cell.is_baseline else "baseline")
    if comparison and (divergence := comparison.divergence):
        floor_nats = _finite(divergence.floor_mean_nats)
        figures = replace(figures, divergence_nats=_finite(divergence.mean_nats), floor_nats=floor_nats)
    timing = timing_summary(cell)
    if timing and not timing.unreliable:
        rate = _finite(timing.tokens_per_s)
        figures = replace(figures, ttft_p50_ms=_finite(timing.ttft_ms), output_tokens_per_s=rate)
    if tracer := tracer_summary(cell):
        figures = replace(figures, tracer_times_bound=_finite(tracer.times_bound))
        facts["tracer seed"] = str(tracer.trace.seed)
    return replace(figures, facts=facts)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _known(facts: dict[str, object]) -> dict[str, str]:
    return {name: one_line(str(value)) for name, value in facts.items() if value is not None}


def _versions(cell: JudgedCell) -> dict[str, str]:
    used = geometry_of(cell)
    versions: dict[str, object] = {"vLLM": used.vllm_version, "torch": used.torch_version}
    return _known(versions | {"driver": cell.result.driver, "model revision": used.model_revision})


def _engine_facts(cell: JudgedCell) -> dict[str, str]:
    """Records the versions, and what `auto` came to, which a new build may decide otherwise."""
    used = geometry_of(cell)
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
