"""Summarises one judged cell. Only this file decides whether a cell has figures to show."""

from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

from harness.analysis.earlier_run import is_fixed
from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import tracer_comparison
from harness.analysis.totals import Answers, GateVerdict, Memory
from harness.core.cell import OFF, Activity
from harness.core.evidence import FLEXIBLE, Geometry
from harness.core.trace import Trace
from harness.report.tracer import TraceView
from harness.util.text import GLYPHS, change, count, number, percent, size
from harness.verdict.divergence import MAX_RATIO_TO_FLOOR
from harness.verdict.records import Comparison, Divergence, PairedScore, SpeedChange

WORST_FIRST = list(GLYPHS)
TROUBLE = ("regression", "error", "inconclusive")
WITHOUT_ENGINE = ("tracer", "threshold")
PASSED_BY = {"accuracy": "score holds", "divergence": "logprobs agree", "tracer": "tracer agrees"}


@dataclass(frozen=True)
class ScoreSummary:
    """Holds what a cell's answers show. The comparisons are with its baseline."""

    answers: Answers
    memory: Memory | None
    stopped_early: bool
    paired: PairedScore | None  # Of the filter that raised the alarm, or else of the lead one.
    partial: bool  # `paired` rests on fewer questions than the run asks.
    has_power: bool
    divergence: Divergence | None
    share_of_bound: float | None


@dataclass(frozen=True)
class TimingSummary:
    levels: dict[int, dict[str, float]]  # The figures at each concurrency.
    ttft_ms: float  # At the lowest concurrency.
    tokens_per_s: float  # At the highest.
    # Those two against the baseline's, if the cell was timed together with it.
    ttft: SpeedChange | None
    throughput: SpeedChange | None
    state: str  # `quiet`, `unchecked`, `reused` or `disturbed`.
    reason: str

    @property
    def unreliable(self) -> bool:
        return self.state in ("disturbed", "reused")


def cell_anchor(cell_id: str) -> str:
    """Returns what follows `index.html#` in a link to the cell's evidence."""
    return f"cell-{quote(cell_id, safe='', errors='backslashreplace')}"


def shown_status(cell: JudgedCell) -> str:
    """Returns the status, but counts no sound baseline as a pass and no excused cell as failed."""
    if cell.excused:
        return "expected"
    if cell.is_baseline and cell.verdict.status == "pass":
        return "baseline"
    return cell.verdict.status


def severity(cell: JudgedCell) -> int:
    return WORST_FIRST.index(shown_status(cell))


def having(cells: Iterable[JudgedCell], *statuses: str) -> list[JudgedCell]:
    """Selects the cells that are shown with one of these statuses, the worst first."""
    return sorted((cell for cell in cells if shown_status(cell) in statuses), key=severity)


def reason_of(cell: JudgedCell) -> str:
    return cell.verdict.reason or cell.result.reason


def failure_text(cell: JudgedCell) -> str:
    """Returns the reason for a reader. A tracer's alarm then starts with its best explanation."""
    if cell.tracer and cell.verdict.status == "regression" and "tracer" in cell.verdict.detectors:
        return tracer_comparison(cell.tracer).reason
    return reason_of(cell)


def detector_summary(cell: JudgedCell) -> str:
    """Says what the status rests on, in words that cannot be taken for the opposite status."""
    detectors = cell.verdict.detectors
    if cell.verdict.status == "pass":
        return ", ".join(PASSED_BY.get(name, name) for name in detectors)
    return f"alarm: {', '.join(detectors)}" if detectors else ""


def dataset_of(cell: JudgedCell) -> str:
    """Returns `tracer` for a cell without an evaluation, as the key `dataset` spells that."""
    return cell.question_set.dataset if cell.checks.evaluation else "tracer"


def geometry_of(cell: JudgedCell) -> Geometry:
    return cell.result.evidence.geometry or Geometry()


def trace_of(cell: JudgedCell) -> Trace | None:
    return cell.tracer.trace if cell.tracer else None


def tracer_summary(cell: JudgedCell) -> TraceView | None:
    trace = trace_of(cell)
    return TraceView(trace, cell.tracer_folder.replay) if trace else None


def was_evaluated(cell: JudgedCell) -> bool:
    """Says whether the real model's answers and timings can be shown."""
    finished = cell.checks.evaluation and cell.result.state == "measured"
    return finished and cell.verdict.status not in ("unsupported", "error")


def engine_comparisons(cell: JudgedCell) -> list[Comparison]:
    """Lists the comparisons of the real model's answers with those of other engines."""
    if not was_evaluated(cell):
        return []
    return [each for each in cell.verdict.comparisons if each.reference not in WITHOUT_ENGINE]


def comparison_with(cell: JudgedCell, reference: str) -> Comparison | None:
    return next((each for each in engine_comparisons(cell) if each.reference == reference), None)


def score_summary(cell: JudgedCell) -> ScoreSummary | None:
    if not was_evaluated(cell):
        return None
    stopped_early = cell.result.evidence.stopped_early
    paired = None
    divergence = None
    if comparison := comparison_with(cell, "baseline"):
        paired = max(comparison.scores, key=_prominence, default=None)
        divergence = comparison.divergence
    partial = False
    has_power = False
    if paired:
        partial = paired.n < len(cell.question_set.questions)
        chose_its_sample = stopped_early and partial
        has_power = paired.has_power and paired.detectable_drop is not None and not chose_its_sample
    return ScoreSummary(
        answers=cell.totals.answers,
        memory=cell.totals.memory,
        stopped_early=stopped_early,
        paired=paired,
        partial=partial,
        has_power=has_power,
        divergence=divergence,
        share_of_bound=_share_of_bound(divergence),
    )


def _prominence(score: PairedScore) -> tuple[bool, bool]:
    return score.alarm, score.filter == FLEXIBLE


def _share_of_bound(divergence: Divergence | None) -> float | None:
    """Takes the peak or the mean's excess over the floor, whichever is nearer to its limit."""
    if not divergence or divergence.peak_bound_nats <= 0:
        return None
    excess = (divergence.ratio_to_floor or 1) - 1
    return max(divergence.peak_nats / divergence.peak_bound_nats, excess / (MAX_RATIO_TO_FLOOR - 1))


def timing_summary(cell: JudgedCell) -> TimingSummary | None:
    if not was_evaluated(cell) or not cell.totals.speed:
        return None
    totals = cell.totals
    if totals.disturbance:
        state, reason = "disturbed", totals.disturbance
    elif cell.reused:
        state, reason = "reused", "measured by an earlier sweep"
    elif not totals.timing_checked:
        state, reason = "unchecked", "what else used the CPU or GPU is not known"
    else:
        state, reason = "quiet", ""
    comparison = comparison_with(cell, "baseline")
    paired = {}
    for each in comparison.speed if comparison else ():
        if each.paired:
            paired[each.metric, each.concurrency] = each
    return TimingSummary(
        levels=totals.speed,
        ttft_ms=totals.speed[min(totals.speed)]["ttft_p50_ms"],
        tokens_per_s=totals.speed[max(totals.speed)]["output_tokens_per_s"],
        ttft=paired.get(("ttft", min(totals.speed))),
        throughput=paired.get(("throughput", max(totals.speed))),
        state=state,
        reason=reason,
    )


def timing_flaw(cell: JudgedCell | None) -> str:
    """Returns `disturbed` or `reused` if the cell's timings cannot be held against another day's."""
    timing = cell and timing_summary(cell)
    return timing.state if timing and timing.unreliable else ""


def speed_changes(cell: JudgedCell, baseline: JudgedCell | None, reference: str) -> list[SpeedChange]:
    """Returns the cell's speed against a reference. Timings that were taken apart count only if both are reliable."""
    comparison = comparison_with(cell, reference)
    if not comparison:
        return []
    is_flawed = timing_flaw(cell) or (reference == "baseline" and timing_flaw(baseline))
    return [each for each in comparison.speed if each.paired or not is_flawed]


def ratio_text(speed: SpeedChange) -> str:
    """Writes a ratio, and never without saying how sure it is."""
    if speed.ratio_interval is None:
        return f"{speed.ratio:.2f} (no interval)"
    low, high = speed.ratio_interval
    return f"{speed.ratio:.2f} ({low:.2f}-{high:.2f})"


def _speed_remark(timing: TimingSummary) -> str:
    remarks = []
    for name, speed in (("throughput", timing.throughput), ("TTFT", timing.ttft)):
        if speed and speed.direction:
            remarks.append(f"{speed.direction} in {name}")
    return ", ".join(remarks)


def threshold_verdict(cell: JudgedCell) -> GateVerdict | None:
    return cell.gate_verdict if was_evaluated(cell) else None


def accuracy_untested(cell: JudgedCell) -> bool:
    passed = shown_status(cell) == "pass" and cell.checks.evaluation
    return passed and not cell.verdict.accuracy_tested


def not_covered(cell: JudgedCell) -> list[str]:
    """Lists the conditions that did not occur, and what the cell's tracer did not mirror."""
    evidence = cell.result.evidence
    missing = []
    if trace := trace_of(cell):
        suffix = " (by the tracer)" if cell.checks.evaluation else ""
        missing += [name + suffix for name in cell.untested]
        if trace.complete:
            missing += trace.coverage.missing
    elif was_evaluated(cell) and (evidence.conditions or not evidence.stopped_early):
        missing += [condition.name for condition in evidence.uncovered]
    return missing


def activities(cell: JudgedCell) -> list[Activity]:
    """Lists what the engine of each of the cell's checks counted."""
    results = [cell.tracer, cell.result] if cell.checks.evaluation else [cell.result]
    return [result.activity for result in results if result and result.activity]


def emulated_graphs(cell: JudgedCell) -> bool:
    replayed = any(activity.graph_replays for activity in activities(cell))
    captured = geometry_of(cell).cuda_graphs not in (None, OFF)
    return cell.cell.platform == "cpu" and (captured or replayed)


def stand_ins(cell: JudgedCell) -> set[str]:
    """Names what ran in the place of a compiled op or a device."""
    trace = trace_of(cell)
    used = set(trace.stand_ins if trace else ())
    for activity in activities(cell):
        used.update(activity.stand_ins)
    return used


def transferred_bytes(cell: JudgedCell) -> int | None:
    """Adds up what a KV connector loaded during both checks. It is None if nothing counted that."""
    counts = [activity.transferred_bytes for activity in activities(cell)]
    if all(moved is None for moved in counts):
        return None
    return sum(filter(None, counts))


def marks(cell: JudgedCell) -> dict[str, str]:
    """Returns the short remarks that stand beside a cell's status, by their kind."""
    found = {}
    if is_fixed(cell):
        found["fixed"] = "fixed"
    if cell.cell.faulty:
        found["fault"] = f"injected fault: {cell.cell.fault}"
    if cell.canary:
        found["canary"] = "canary, caught" if cell.excused else "canary, NOT caught"
    if cell.known_failure:
        found["known"] = "known failure, passes again" if cell.recovered else "known failure"
    trace = trace_of(cell)
    if trace and trace.interpreted:
        found["interpreted"] = "interpreted"
    if emulated_graphs(cell):
        found["graphs"] = "graphs emulated"
    if moved := transferred_bytes(cell):
        found["connector"] = f"connector moved {size(moved)}"
    if accuracy_untested(cell):
        found["accuracy"] = "accuracy untested"
    if was_evaluated(cell) and cell.result.evidence.stopped_early:
        found["early"] = "stopped early"
    if was_evaluated(cell) and cell.totals.answers.empty:
        found["empty"] = count(cell.totals.answers.empty, "empty answer")
    timing = timing_summary(cell)
    if timing and (remark := _speed_remark(timing)):
        found["speed"] = remark
    if flaw := timing_flaw(cell):
        found["timing"] = f"timing {flaw}"
    if threshold := threshold_verdict(cell):
        found["threshold"] = f"vLLM's threshold: {threshold.status} ({threshold.reason})"
    return found


def figure_texts(cell: JudgedCell) -> dict[str, str]:
    """Writes the figures that a cell has, by the heading of their column in a text table."""
    texts = {}
    if tracer := tracer_summary(cell):
        texts["steps"] = f"{tracer.trace.steps:,}"
        texts["error/bound"] = tracer.error
    if score := score_summary(cell):
        texts["n"] = str(score.answers.n)
        if lead := score.answers.lead:
            texts["score"] = percent(lead.value)
        if paired := score.paired:
            least, most = paired.drop_interval
            texts["change, points"] = f"{change(paired.drop)} ({change(most)} to {change(least)})"
    if timing := timing_summary(cell):
        for heading, speed in (("tok/s ratio", timing.throughput), ("TTFT ratio", timing.ttft)):
            if speed:
                texts[heading] = ratio_text(speed)
        texts["TTFT ms"] = number(timing.ttft_ms)
        texts["tok/s"] = number(timing.tokens_per_s)
    return texts
