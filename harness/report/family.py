"""A baseline and the cells judged against it: the unit inside which figures can be compared."""

from dataclasses import dataclass
from functools import cached_property

from harness.core.cell import AUTO
from harness.core.evidence import QuestionSet
from harness.report.entry import CellView, worst_first
from harness.util.text import count, number

WHOLE = "all of the layers and heads"


@dataclass(frozen=True)
class CellGroup:
    baseline: CellView | None
    cells: list[CellView]

    @cached_property
    def members(self) -> list[CellView]:
        return [self.baseline, *self.cells] if self.baseline else self.cells

    @property
    def exam(self) -> QuestionSet:
        return self.members[0].judged.exam

    @property
    def title(self) -> str:
        first = self.members[0]
        dtype = first.geometry.dtype or first.judged.cell.dtype
        parts = (first.judged.cell.model, "" if dtype == AUTO else dtype, self.exam.dataset, first.hardware)
        return " · ".join(filter(None, parts))

    @cached_property
    def troubled(self) -> list[CellView]:
        return worst_first([view for view in self.members if view.troubled])

    @property
    def canaries(self) -> list[CellView]:
        return [view for view in self.cells if view.judged.canary]

    @property
    def swept(self) -> list[CellView]:
        return [view for view in self.cells if not view.judged.canary]

    @property
    def protocol(self) -> str:
        if self.members[0].judged.tracer_only:
            sizes = dict.fromkeys(", ".join(view.trace.trace.shrunk) or WHOLE for view in self.members if view.trace)
            return f"A tracer with {'; or with '.join(sizes) or WHOLE}, held against its exact logits"
        exam = self.exam
        shots = f"{exam.shots}-shot" + (" (shared shots)" if exam.shared_shots else "")
        lengths = f"answers of {exam.min_tokens} to {exam.max_tokens} tokens"
        parts = [count(len(exam.questions), "question"), shots, *exam.manner, lengths, f"seed {exam.seed}"]
        return ", ".join(parts)

    @property
    def concurrency(self) -> int | None:
        return max((level for view in self.members for level in view.speed), default=None)

    @cached_property
    def _contenders(self) -> list[CellView]:
        top = self.concurrency
        return [view for view in self.cells if view.status == "pass" and not view.fault_mark and top in view.speed]

    @cached_property
    def fastest(self) -> CellView | None:
        """The passing cell whose throughput is shown to be above that of every other."""
        if len(self._contenders) < 2 or any(view.timing_mark for view in self._contenders):
            return None
        leader = max(self._contenders, key=lambda view: view.output_tokens_per_s or 0)
        rivals = [view for view in self._contenders if view is not leader]
        return leader if all(_shown_faster(leader, rival) for rival in rivals) else None

    @property
    def fastest_figures(self) -> str:
        fastest = self.fastest
        top = self.concurrency
        if not fastest or top is None:
            return ""
        rate = fastest.speed[top]["output_tokens_per_s"]
        stated = f"{number(rate)} tokens/s at concurrency {top}"
        stated += f" on {fastest.build}" if fastest.build else ""
        compared = list(self._contenders)
        baseline = self.baseline
        if baseline and top in baseline.speed and not baseline.timing_mark:
            compared.append(baseline)
            if _shown_faster(fastest, baseline) or _shown_faster(baseline, fastest):
                stated += f", {rate / baseline.speed[top]['output_tokens_per_s']:.2f} times the baseline's"
        if any(view.timing == "unchecked" for view in compared):
            stated += " (unchecked for other work on the machine)"
        return stated

    @property
    def ranking(self) -> str:
        """The fastest cell, or why none is named. Empty where there are no two to rank."""
        if self.fastest:
            return f"Fastest passing cell: {self.fastest.label}, {self.fastest_figures}."
        if len(self._contenders) < 2:
            return ""
        marks = [view.timing_mark for view in self._contenders if view.timing_mark]
        if marks:
            kinds = " or ".join(sorted(set(marks)))
            return f"No ranking by speed: the timings of {count(len(marks), 'passing cell')} are {kinds}."
        return "No ranking by speed: the timings do not separate the cells."


def _shown_faster(view: CellView, other: CellView) -> bool:
    interval = view.totals.throughput_interval
    other_interval = other.totals.throughput_interval
    return bool(interval and other_interval and interval[0] > other_interval[1])


def families_of(entries: list[CellView]) -> list[CellGroup]:
    """The cells by their baseline, or by their model and dtype if they have none. The worst groups come first."""
    baselines: dict[object, CellView] = {view.id: view for view in entries if view.judged.is_baseline}
    cells: dict[object, list[CellView]] = {}
    for view in entries:
        judged = view.judged
        if judged.is_baseline:
            cells.setdefault(view.id, [])
        else:
            cells.setdefault(judged.baseline_id or (judged.cell.model, judged.cell.dtype), []).append(view)
    groups = [CellGroup(baselines.get(key), members) for key, members in cells.items()]
    return sorted(groups, key=lambda group: min(view.severity for view in group.members))
