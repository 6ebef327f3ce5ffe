"""From a judged run to the figures that history keeps of it."""

import math
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.evidence import QuestionSet, TimedBatch
from harness.report.entry import CellView
from harness.store.figures import Figures, save_figures
from harness.store.pages import page_path, save_page
from harness.store.run import RunFolder
from harness.util.files import digest
from harness.util.text import one_line
from harness.verdict.records import Divergence

REASON_CHARS = 300


def record(run: RunFolder, judged: JudgedRun, report: Path | None = None) -> None:
    """Keeps the run's figures in its folder, and the page of its `report`, so that history need not judge it again."""
    manifest = run.manifest()
    page_path(run, manifest).unlink(missing_ok=True)
    save_figures(run, manifest, figures_of(judged))
    if report:
        save_page(run, manifest, (report / "index.html").read_bytes())


def figures_of(judged: JudgedRun) -> dict[str, Figures]:
    """By cell id. A cell with an injected fault has none."""
    by_id = {cell.id: cell for cell in judged.cells}
    protocols = {cell.id: _question_facts(cell.exam) for cell in judged.cells if not cell.baseline_id}
    figures = {}
    for cell in judged.cells:
        baseline = by_id[cell.baseline_id or cell.id]
        if not cell.cell.faulty:
            figures[cell.id] = _figures(cell, baseline, protocols[baseline.id], judged.hardware)
    return figures


def _figures(cell: JudgedCell, baseline: JudgedCell, protocol: dict[str, str], run_hardware: str) -> Figures:
    view = CellView(cell)
    score = view.answers.lead
    divergence = _divergence(view)
    # An engine that died before it reported its versions had those of a baseline from the same build.
    same_build = all(getattr(cell.cell, key) == getattr(baseline.cell, key) for key in ("python", "env"))
    borrowed = _versions(baseline) if same_build and cell.result.evidence.geometry is None else {}
    facts = borrowed | _versions(cell) | _engine_facts(view) | protocol | _load_facts(view.evidence.timings)
    facts |= _commits(cell)
    if view.trace:
        facts["tracer seed"] = str(view.trace.trace.seed)
    return Figures(
        status=cell.verdict.status,
        hardware=cell.hardware or run_hardware,
        reason="" if view.status == "pass" else one_line(view.reason, REASON_CHARS),
        finished_at=cell.result.finished_at,
        excused=cell.known_failure is not None,
        stopped_early=view.evidence.stopped_early,
        questions=score.n if score else 0,
        accuracy=score.value if score else None,
        divergence_nats=_finite(divergence.mean_nats) if divergence else None,
        floor_nats=_finite(divergence.floor_mean_nats) if divergence else None,
        ttft_p50_ms=None if view.timing_mark else _finite(view.ttft_p50_ms),
        output_tokens_per_s=None if view.timing_mark else _finite(view.output_tokens_per_s),
        facts=facts,
        tracer_times_bound=_finite(view.trace.times_bound) if view.trace else None,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _divergence(view: CellView) -> Divergence | None:
    """From the baseline; a baseline's own is from its noise floor."""
    reference = "noise floor" if view.judged.is_baseline else "baseline"
    return next((each.divergence for each in view.comparisons if each.reference == reference), None)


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


def _commits(cell: JudgedCell) -> dict[str, str]:
    commits = {}
    for source in cell.result.sources:
        if source.commit:
            edits = " with edits" if source.dirty else ""
            commits[f"{source.name or source.role} commit"] = source.commit[:10] + edits
    return commits


def _engine_facts(view: CellView) -> dict[str, str]:
    """What `auto` came to, which a new build may decide otherwise."""
    return _known(
        {
            "runner": view.geometry.runner,
            "backend used": view.attention.backend,
            "block size used": view.attention.block_tokens,
            "kernel block size": view.attention.kernel_block_tokens,
            "layout used": view.geometry.layout,
            "dtype used": view.geometry.dtype,
        }
    )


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
