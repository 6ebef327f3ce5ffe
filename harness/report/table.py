"""Builds one row per cell, for the API's DataFrame and for cells.csv."""

from typing import Any

import pandas as pd

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.cell import FEATURES, FLAG_PREFIX
from harness.core.evidence import FLEXIBLE, STRICT, GroupGeometry
from harness.report import cells
from harness.report.axes import PREFILL, aligned_axes
from harness.report.status import cell_status
from harness.util.text import one_line
from harness.verdict.records import SpeedChange

Row = dict[str, Any]

REQUESTED = ["model", "dtype", "kv_cache_dtype", "tp", "backend", "block_size", "block_policy"]
REQUESTED += ["padding", "layout", "allocator", "pp", "dcp", *FEATURES]
SCORE_COLUMNS = {STRICT: "exact_match_strict", FLEXIBLE: "exact_match_flexible"}
FLAGS = ["baseline", "expected", "canary", "accuracy_tested", "shared_shots", "stopped_early"]
FLAGS += ["features_active", "graphs_emulated", "fixed"]
COUNTS = ("shots", "min_tokens", "max_tokens", "n", "failed", "empty", "cut", "tracer_steps")
RATIOS = ("throughput_ratio", "ttft_ratio")
FLOATS = ("detectable_drop", "ttft_p50_ms", "output_tokens_per_s", "tracer_times_bound")


def cells_frame(run: JudgedRun) -> pd.DataFrame:
    """Returns the columns of cells.csv in nullable dtypes. Axes are text, since `auto` is one."""
    frame = pd.DataFrame(_rows(run), dtype=object)
    frame["directory"] = pd.Series([str(cell.directory) for cell in run.cells], dtype=object)
    return frame.astype({name: _dtype(name) for name in frame.columns})


def cells_csv(run: JudgedRun) -> str:
    rows = []
    for row in _rows(run):
        rows.append({name: _field(value) for name, value in row.items()})
    frame = pd.DataFrame(rows, dtype=object).drop(columns="rerun")  # Escaping would spoil it.
    return frame.to_csv(index=False, lineterminator="\n")


def _dtype(column: str) -> str:
    if column in FLAGS:
        return "boolean"
    if column.startswith((PREFILL, FLAG_PREFIX)):
        return "string[python]"
    if column in COUNTS or column.endswith(("_bytes", "_concurrency", "_block_size")):
        return "Int64"
    if column in FLOATS or column.startswith(("exact_match_", "score_", "drop", "divergence_", *RATIOS)):
        return "Float64"
    return "string[python]"  # Arrow's strings refuse the lone surrogates that a log can hold.


def _field(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = one_line(value)
    if text.startswith(("=", "+", "-", "@")):  # A spreadsheet would run it as a formula.
        return f"'{text}"
    return text


def _rows(run: JudgedRun) -> list[Row]:
    """Starts each row from the cell's plain values in status.json."""
    rows = []
    for cell, axes in zip(run.cells, aligned_axes([cell.cell for cell in run.cells]), strict=True):
        row = cell_status(cell, run)
        tracer = row.pop("tracer") or {}
        del row["known_failure"], row["gate"]
        row["detectors"] = " ".join(row["detectors"])
        row["not_covered"] = "; ".join(row["not_covered"])
        row["stand_ins"] = "; ".join(row["stand_ins"])
        row["baseline_cell"] = cell.baseline_id
        for name, value in axes.items():
            if name in REQUESTED or name.startswith((FLAG_PREFIX, PREFILL)):
                row[name] = value
        row |= _accuracy(cell) | _speed_and_memory(cell) | _checks(cell, tracer.get("status"))
        rows.append(row | {"run_status": run.status, "run_untested": "; ".join(run.untested)})
    return rows


def _accuracy(cell: JudgedCell) -> Row:
    asked = cell.question_set if cell.checks.evaluation else None
    summary = cells.score_summary(cell)
    answers = summary and summary.answers
    paired = summary and summary.paired
    divergence = summary and summary.divergence
    scores = dict.fromkeys(SCORE_COLUMNS.values())
    for name, score in answers.scores.items() if answers else ():
        scores[SCORE_COLUMNS.get(name) or f"score_{one_line(name)}"] = score.value
    return {
        "shots": asked and asked.shots,
        "shared_shots": asked and asked.shared_shots,
        "min_tokens": asked and asked.min_tokens,
        "max_tokens": asked and asked.max_tokens,
        "n": answers and answers.n,
        "failed": answers and answers.failed,
        "empty": answers and answers.empty,
        "cut": answers and answers.cut,
        "stopped_early": bool(summary and summary.stopped_early),
        **scores,
        "paired_filter": paired and paired.filter,
        "drop": paired and paired.drop,
        "drop_low": paired and paired.drop_interval[0],
        "drop_high": paired and paired.drop_interval[1],
        "detectable_drop": paired and paired.detectable_drop,
        "divergence_mean_nats": divergence and divergence.mean_nats,
        "divergence_peak_nats": divergence and divergence.peak_nats,
        "divergence_share_of_bound": summary and summary.share_of_bound,
    }


def _ratio(column: str, speed: SpeedChange | None) -> Row:
    low, high = (speed and speed.ratio_interval) or (None, None)
    return {column: speed and speed.ratio, f"{column}_low": low, f"{column}_high": high}


def _speed_and_memory(cell: JudgedCell) -> Row:
    timing = cells.timing_summary(cell)
    summary = cells.score_summary(cell)
    memory = summary and summary.memory
    geometry = cells.geometry_of(cell)
    attention = geometry.attention or GroupGeometry(kind="", layers=0)
    return {
        **_ratio("throughput_ratio", timing.throughput if timing else None),
        **_ratio("ttft_ratio", timing.ttft if timing else None),
        "ttft_p50_ms": timing and timing.ttft_ms,
        "ttft_concurrency": timing and min(timing.levels),
        "output_tokens_per_s": timing and timing.tokens_per_s,
        "throughput_concurrency": timing and max(timing.levels),
        "runner": geometry.runner or cell.cell.features.get("runner"),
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
    }


def _checks(cell: JudgedCell, tracer_status: str | None) -> Row:
    tracer = cells.tracer_summary(cell)
    proofs = cell.proofs
    return {
        "tracer_status": tracer_status,
        "tracer_steps": tracer and tracer.trace.steps,
        "tracer_times_bound": tracer and tracer.times_bound,
        "tracer_place": tracer and tracer.place,
        "features_active": all(proof.active for proof in proofs) if proofs else None,
        "feature_proofs": "; ".join(map(str, proofs)),
    }
