"""One cell as every format shows it. Only this file decides whether a cell has figures."""

from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from harness.analysis.before_after import is_fixed
from harness.analysis.gate import GateVerdict, gate_verdict
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import tracer_comparison
from harness.analysis.memory import Memory
from harness.analysis.scores import Answers
from harness.analysis.totals import Totals, totals_of
from harness.core.evidence import FLEXIBLE, Evidence, Geometry, GroupGeometry
from harness.report.axes import Axes, axes_of, label_of, varying
from harness.report.rerun import rerun_command
from harness.report.trace_view import TraceView
from harness.store.run import CellFolder
from harness.util.text import GLYPHS, clip_start, one_line, shell
from harness.verdict.divergence import MAX_RATIO_TO_FLOOR
from harness.verdict.records import Comparison, Divergence, PairedScore

WORST_FIRST = list(GLYPHS)
TROUBLE = ("regression", "error", "inconclusive")
MAX_NAME_CHARS = 160
PASSED_BY = {"accuracy": "score holds", "divergence": "logprobs agree", "tracer": "tracer agrees"}


def cell_anchor(cell_id: str) -> str:
    """What follows `index.html#` in a link to the cell's evidence."""
    return f"cell-{quote(cell_id, safe='', errors='backslashreplace')}"


@dataclass(frozen=True, eq=False)
class CellView:
    """`build`, `hardware` and `model` are empty unless they tell this cell from another of its run."""

    judged: JudgedCell
    build: str = ""
    hardware: str = ""
    model: str = ""
    run_name: str = ""
    varied: tuple[str, ...] = ()  # The axes that make up its label.

    @property
    def label(self) -> str:
        """The cell's name in tables and plots: its values of the axes that vary in its run."""
        if self.judged.canary:
            return "canary"
        values = label_of(self.axes, self.varied)
        if self.judged.is_baseline:
            return f"baseline {values}".rstrip()
        return values or label_of(self.axes, ["backend"])

    @property
    def name(self) -> str:
        """The label, short enough for a link. A long one loses its middle: paths and flags differ at their ends."""
        label = one_line(self.label, 10_000)
        if len(label) <= MAX_NAME_CHARS:
            return label
        return label[: MAX_NAME_CHARS // 2] + clip_start(label, MAX_NAME_CHARS // 2)

    @property
    def context(self) -> str:
        return " · ".join(filter(None, (self.model, self.hardware, self.build)))

    @property
    def id(self) -> str:
        return self.judged.id

    @property
    def anchor(self) -> str:
        return cell_anchor(self.id)

    @property
    def status(self) -> str:
        return self.judged.verdict.status

    @property
    def standing(self) -> str:
        """The status, except that a sound baseline does not count as a pass, nor an excused cell as a failure."""
        if self.judged.excused:
            return "expected"
        return "baseline" if self.judged.is_baseline and self.status == "pass" else self.status

    @property
    def severity(self) -> int:
        return WORST_FIRST.index(self.standing)

    @property
    def troubled(self) -> bool:
        return self.standing in TROUBLE

    @property
    def reason(self) -> str:
        return self.judged.verdict.reason or self.judged.result.reason

    @property
    def detectors(self) -> str:
        return ", ".join(self.judged.verdict.detectors)

    @property
    def grounds(self) -> str:
        """What the status rests on, in words that cannot be taken for the opposite status."""
        detectors = self.judged.verdict.detectors
        if self.status == "pass":
            return ", ".join(PASSED_BY.get(name, name) for name in detectors)
        return f"alarm: {self.detectors}" if detectors else ""

    @property
    def accuracy_untested(self) -> bool:
        return self.standing == "pass" and not self.judged.verdict.accuracy_tested and not self.judged.tracer_only

    @property
    def fixed(self) -> bool:
        return is_fixed(self.judged)

    @property
    def fault_mark(self) -> str:
        return f"injected fault: {self.judged.cell.fault}" if self.judged.cell.faulty else ""

    @property
    def marks(self) -> list[str]:
        untested = "accuracy untested" if self.accuracy_untested else ""
        early = "stopped early" if self.evidence.stopped_early else ""
        fixed = "fixed" if self.fixed else ""
        interpreted = "interpreted" if self.trace and self.trace.trace.interpreted else ""
        of_cell = (fixed, self.fault_mark, self.canary_mark, self.known_mark, interpreted)
        gate = f"vLLM's threshold: {self.gate.status} ({self.gate.reason})" if self.gate else ""
        marks = (*of_cell, untested, early, self.timing_warning, gate)
        return [mark for mark in marks if mark]

    @cached_property
    def gate(self) -> GateVerdict | None:
        return gate_verdict(self.judged.gate, self.judged) if self.judged.gate and self.scored else None

    @property
    def canary_mark(self) -> str:
        return f"canary, {'caught' if self.judged.excused else 'NOT caught'}" if self.judged.canary else ""

    @property
    def known_mark(self) -> str:
        if self.judged.recovered:
            return "known failure, passes again"
        return "known failure" if self.judged.known_failure else ""

    @property
    def scored(self) -> bool:
        answered = self.judged.result.state == "measured" and not self.judged.tracer_only
        return answered and self.status not in ("unsupported", "error")

    @cached_property
    def tracer_comparison(self) -> Comparison | None:
        return tracer_comparison(self.judged.tracer) if self.judged.tracer else None

    @cached_property
    def trace(self) -> TraceView | None:
        tracer = self.judged.tracer
        if tracer is None or tracer.trace is None:
            return None
        folder = CellFolder(self.judged.directory)
        return TraceView(tracer.trace, folder.replay if self.judged.tracer_only else folder.tracer.replay)

    @property
    def evidence(self) -> Evidence:
        return self.judged.result.evidence if self.scored else Evidence()

    @property
    def geometry(self) -> Geometry:
        return self.judged.result.evidence.geometry or Geometry()

    @property
    def attention(self) -> GroupGeometry:
        return self.geometry.attention or GroupGeometry(kind="", layers=0)

    @cached_property
    def axes(self) -> Axes:
        return axes_of(self.judged.cell)

    @cached_property
    def traits(self) -> Axes:
        """The axes as a reader needs them: with the hardware, and with the vLLM that an interpreter stands for."""
        python = f"{self.axes['python']} ({self.build})" if self.build else self.axes["python"]
        return self.axes | {"python": python, "hardware": self.hardware}

    @property
    def filter_keys(self) -> dict[str, str]:
        """What `key=value` is held against in the page's filter."""
        keys = self.traits | {"hardware": self.judged.hardware or self.hardware, "status": self.standing, "id": self.id}
        return {key: one_line(value, 600) for key, value in keys.items()}

    @cached_property
    def totals(self) -> Totals:
        return self.judged.totals if self.scored else totals_of(Evidence())

    @property
    def answers(self) -> Answers:
        return self.totals.answers

    @property
    def memory(self) -> Memory | None:
        return self.totals.memory

    @property
    def speed(self) -> dict[int, dict[str, float]]:
        return self.totals.speed

    @property
    def ttft_p50_ms(self) -> float | None:
        return self.speed[min(self.speed)]["ttft_p50_ms"] if self.speed else None

    @property
    def output_tokens_per_s(self) -> float | None:
        return self.speed[max(self.speed)]["output_tokens_per_s"] if self.speed else None

    @property
    def timing(self) -> str | None:
        """How far the timings can be trusted: `disturbed`, `reused`, `unchecked` or `quiet`. None without any."""
        if not self.speed:
            return None
        if self.totals.disturbance:
            return "disturbed"
        if self.judged.reused:
            return "reused"
        return "quiet" if self.totals.timing_checked else "unchecked"

    @property
    def timing_mark(self) -> str:
        """Stands beside a timing from which nothing may be concluded."""
        return self.timing if self.timing in ("disturbed", "reused") else ""

    @property
    def timing_warning(self) -> str:
        """The mark, where it stands apart from the figures."""
        return f"timing {self.timing_mark}" if self.timing_mark else ""

    @property
    def timing_reason(self) -> str:
        reasons = {
            "disturbed": self.totals.disturbance,
            "reused": "measured by an earlier sweep",
            "unchecked": "what else used the CPU or GPU is not known",
        }
        return reasons.get(self.timing or "", "")

    @property
    def comparisons(self) -> tuple[Comparison, ...]:
        """With other engines."""
        comparisons = self.judged.verdict.comparisons if self.scored else ()
        return tuple(each for each in comparisons if each.reference != "tracer")

    @property
    def comparison(self) -> Comparison | None:
        """The comparison with the cell's own baseline."""
        return next((c for c in self.comparisons if c.reference == "baseline"), None)

    @property
    def objecting(self) -> str:
        """The references other than the baseline that found a regression."""
        others = [c for c in self.comparisons if c is not self.comparison]
        return ", ".join(c.reference for c in others if c.status == "regression")

    @property
    def paired(self) -> PairedScore | None:
        """Against the baseline: the filter that raised the alarm, or else the lead one."""
        scores = self.comparison.scores if self.comparison else ()
        return max(scores, key=lambda score: (score.alarm, score.filter == FLEXIBLE), default=None)

    @property
    def answered_part(self) -> bool:
        """Whether its change in score rests on fewer questions than the run asks."""
        return self.paired is not None and self.paired.n < len(self.judged.exam.questions)

    @property
    def score_has_power(self) -> bool:
        """Whether its answers could have shown a drop. A cell that was stopped early chose its own sample."""
        paired = self.paired
        if paired is None or (self.evidence.stopped_early and self.answered_part):
            return False
        return paired.has_power and paired.detectable_drop is not None

    @property
    def divergence(self) -> Divergence | None:
        return self.comparison.divergence if self.comparison else None

    @property
    def share_of_bound(self) -> float | None:
        """The larger of the peak and the mean's excess over the floor, each as a share of what is allowed."""
        divergence = self.divergence
        if not divergence or divergence.peak_bound_nats <= 0:
            return None
        mean = ((divergence.ratio_to_floor or 1) - 1) / (MAX_RATIO_TO_FLOOR - 1)
        return max(divergence.peak_nats / divergence.peak_bound_nats, mean)

    @property
    def uncovered(self) -> list[str]:
        """A cell that was stopped before its probes has its verdict already, and lacks nothing."""
        if self.trace:
            return self.trace.trace.coverage.missing if self.trace.trace.complete else []
        if self.evidence.stopped_early and not self.evidence.conditions:
            return []
        return [condition.name for condition in self.evidence.uncovered]

    @property
    def rerun(self) -> str:
        return rerun_command(self.judged.overrides, self.run_name)

    @property
    def diagnose(self) -> str | None:
        command = shell(["kvharness", "diagnose", str(self.judged.directory)])
        return command if self.status == "regression" else None


def entries_of(run: JudgedRun) -> list[CellView]:
    hardware = [cell.hardware or run.hardware for cell in run.cells]
    several_machines = len(set(hardware)) > 1
    several_models = len({cell.cell.model for cell in run.cells}) > 1
    baselines = [axes_of(cell.cell) for cell in run.cells if cell.is_baseline]
    swept = [axes_of(cell.cell) for cell in run.cells if not (cell.is_baseline or cell.canary)]
    among_baselines = tuple(varying(baselines))
    among_cells = tuple(varying(swept) or varying(baselines + swept))  # A lone cell: what sets it apart from stock.
    views = []
    for cell, build, machine in zip(run.cells, _builds(run), hardware, strict=True):
        view = CellView(
            cell,
            build=build,
            hardware=machine if several_machines else "",
            model=cell.cell.model if several_models else "",
            run_name=run.name,
            varied=among_baselines if cell.is_baseline else among_cells,
        )
        views.append(view)
    return views


def _builds(run: JudgedRun) -> list[str]:
    """An engine that never reported its version had that of another from the same interpreter."""
    sources = [(cell.cell.python, cell.cell.env.get("PYTHONPATH"), cell.hardware) for cell in run.cells]
    versions = [(cell.result.evidence.geometry or Geometry()).vllm_version for cell in run.cells]
    known = {source: version for source, version in zip(sources, versions, strict=True) if version}
    if len({cell.cell.python for cell in run.cells}) < 2 and len(set(filter(None, versions))) < 2:
        return [""] * len(run.cells)
    filled = [version or known.get(source, "unknown") for source, version in zip(sources, versions, strict=True)]
    return [f"vLLM {one_line(version, 60)}" for version in filled]


def worst_first(entries: list[CellView]) -> list[CellView]:
    return sorted(entries, key=lambda entry: entry.severity)
