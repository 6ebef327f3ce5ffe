"""One row per cell: a DataFrame, and cells.csv."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from harness.analysis.judged_run import JudgedRun
from harness.core.cell import FEATURES, FLAG_PREFIX
from harness.core.evidence import FLEXIBLE, STRICT
from harness.report.entry import CellView, entries_of
from harness.util.text import one_line

REQUESTED = (
    "model",
    "dtype",
    "kv_cache_dtype",
    "tp",
    "backend",
    "block_size",
    "block_policy",
    "padding",
    "layout",
    "allocator",
    "fault",
)
SCORE_COLUMNS = {STRICT: "exact_match_strict", FLEXIBLE: "exact_match_flexible"}
FLAGS = ("baseline", "expected", "accuracy_tested", "shared_shots", "stopped_early", "features_active")
COUNTS = ("shots", "min_tokens", "max_tokens", "n", "failed", "empty", "cut", "tracer_steps")
FLOATS = ("detectable_drop", "ttft_p50_ms", "output_tokens_per_s", "tracer_times_bound")


def cells_frame(run: JudgedRun | Sequence[CellView]) -> pd.DataFrame:
    """The columns of cells.csv in pandas' nullable dtypes, with text as it is. Axes are text, since `auto` is one."""
    views = entries_of(run) if isinstance(run, JudgedRun) else run
    frame = pd.DataFrame(_rows(views), dtype=object)
    frame["canary"] = [view.judged.canary for view in views]
    frame["directory"] = pd.Series([str(view.judged.directory) for view in views], dtype=object)
    frame["rerun"] = pd.Series([view.rerun for view in views], dtype=object)
    return frame.astype({name: _dtype(name) for name in frame.columns})


def cells_csv(run: JudgedRun | list[CellView]) -> str:
    entries = entries_of(run) if isinstance(run, JudgedRun) else run
    frame = pd.DataFrame(_rows(entries), dtype=object)
    fields = {name: pd.Series([_field(value) for value in frame[name]], dtype=object) for name in frame}
    return pd.DataFrame(fields).to_csv(index=False, lineterminator="\n")


def _dtype(column: str) -> str:
    if column in (*FLAGS, "canary"):
        return "boolean"
    if column in COUNTS or column.endswith(("_bytes", "_concurrency", "_block_size")):
        return "Int64"
    if column in FLOATS or column.startswith(("exact_match_", "score_", "drop", "divergence_")):
        return "Float64"
    return "string[python]"  # Arrow's strings refuse the lone surrogates that a log can hold.


def _rows(views: Sequence[CellView]) -> list[dict[str, Any]]:
    flags = sorted({name for view in views for name in view.axes if name.startswith(FLAG_PREFIX)})
    return [_row(view, flags) for view in views]


def _row(view: CellView, flags: Sequence[str]) -> dict[str, Any]:
    judged = view.judged
    geometry = view.geometry
    attention = view.attention
    answers = view.answers
    paired = view.paired
    memory = view.memory
    counts = {"n": answers.n, "failed": answers.failed, "empty": answers.empty, "cut": answers.cut}
    scores = {name: score.value for name, score in answers.scores.items()}
    return {
        "cell": view.id,
        "baseline": judged.is_baseline,
        "baseline_cell": judged.baseline_id,
        **{name: view.axes[name] for name in REQUESTED},
        "vllm_version": geometry.vllm_version,
        "hardware": judged.hardware,
        "runner": geometry.runner or judged.cell.features.get("runner"),
        "status": view.status,
        "reason": view.reason,
        "expected": judged.excused,
        "detectors": " ".join(judged.verdict.detectors),
        "accuracy_tested": judged.verdict.accuracy_tested,
        "dataset": judged.exam.dataset,
        "shots": judged.exam.shots,
        "shared_shots": judged.exam.shared_shots,
        "min_tokens": judged.exam.min_tokens,
        "max_tokens": judged.exam.max_tokens,
        **(counts if view.scored else dict.fromkeys(counts)),
        "stopped_early": view.evidence.stopped_early,
        **{column: scores.get(name) for name, column in SCORE_COLUMNS.items()},
        "paired_filter": paired and paired.filter,
        "drop": paired and paired.drop,
        "drop_low": paired and paired.drop_interval[0],
        "drop_high": paired and paired.drop_interval[1],
        "detectable_drop": paired and paired.detectable_drop,
        "divergence_mean_nats": view.divergence and view.divergence.mean_nats,
        "divergence_peak_nats": view.divergence and view.divergence.peak_nats,
        "divergence_share_of_bound": view.share_of_bound,
        "not_covered": "; ".join(view.uncovered),
        "ttft_p50_ms": view.ttft_p50_ms,
        "ttft_concurrency": min(view.speed, default=None),
        "output_tokens_per_s": view.output_tokens_per_s,
        "throughput_concurrency": max(view.speed, default=None),
        "effective_backend": attention.backend,
        "effective_dtype": geometry.dtype,
        "effective_layout": geometry.layout,
        "effective_block_size": attention.block_tokens,
        "kernel_block_size": attention.kernel_block_tokens,
        "page_bytes": attention.page_bytes,
        "padded_page_bytes": attention.padded_page_bytes,
        "page_stride_bytes": attention.page_stride_bytes,
        "pool_bytes": geometry.pool_bytes,
        "request_used_bytes": memory and round(memory.used_bytes),
        "request_tail_bytes": memory and round(memory.tail_bytes),
        "request_padding_bytes": memory and round(memory.padding_bytes),
        "timing": view.timing,
        "timing_reason": view.timing_reason,
        "tracer_status": view.tracer_comparison and view.tracer_comparison.status,
        "tracer_steps": view.trace and view.trace.trace.steps,
        "tracer_times_bound": view.trace and view.trace.times_bound,
        "tracer_place": view.trace and view.trace.place,
        **{name: view.axes[name] for name in FEATURES if name != "runner"},
        **{name: view.axes[name] for name in flags},
        "features_active": all(proof.active for proof in judged.proofs) if judged.proofs else None,
        "feature_proofs": "; ".join(map(str, judged.proofs)),
        **{f"score_{one_line(name)}": value for name, value in scores.items() if name not in SCORE_COLUMNS},
    }


def _field(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        text = one_line(value)
        # A spreadsheet would run text that starts like a formula.
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return value
