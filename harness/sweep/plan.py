"""From families to a manifest: exams built, folders named, twins found."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import judge_run
from harness.analysis.twins import comparable_twin
from harness.config.baselines import BaselineGroup
from harness.config.known_failures import Listed, read_known_failures
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO, Cell, Result
from harness.core.evidence import QuestionSet
from harness.core.settings import BUILTIN
from harness.engine.build import hardware
from harness.measure.probe_plan import boundaries
from harness.measure.session import Workload
from harness.measure.tasks import build_exam
from harness.store.records import Entry, Manifest, Twin
from harness.store.run import CellFolder, RunFolder
from harness.sweep.identity import folder_name, label
from harness.sweep.refusals import refusals_for
from harness.util.errors import UsageError
from harness.util.files import digest
from harness.verdict.records import Rules

FALLBACK_NOTE = (
    f"gsm8k could not be reached, so this run used {BUILTIN}: generated problems whose scores are not gsm8k "
    "scores. Set GSM8K_DIR to run gsm8k."
)


@dataclass(frozen=True)
class SweepPlan:
    """`workloads` are keyed by exam id, `refusals` by entry id, and the other maps by reference id."""

    config: SweepConfig
    run: RunFolder
    manifest: Manifest
    workloads: dict[str, Workload]
    floors: dict[str, Cell]
    twin_folders: dict[str, CellFolder]
    twin_hardware: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def without_launch(self, entry_id: str) -> Result | None:
        """The result of an entry for which no engine is to be started."""
        if entry_id in self.refusals:
            return Result("unsupported", self.refusals[entry_id])
        spent = datetime.now(UTC) - datetime.fromisoformat(self.manifest.started_at)
        if (budget := self.config.budget_minutes) and spent.total_seconds() > 60 * budget:
            return Result("error", f"not run: budget_minutes={budget:g} was spent. The same command carries on")
        return None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _workload(config: SweepConfig, dataset: str, block_sizes: Sequence[int]) -> Workload:
    folder = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    exam, score = build_exam(dataset, folder, config.limit, config.accuracy)
    return Workload(exam, score, config.accuracy, config.probes, config.timing, tuple(block_sizes))


def _other_runs(config: SweepConfig, run: RunFolder) -> dict[str, JudgedRun]:
    others = {}
    for key, place in (("against", config.against), ("anchor", config.anchor)):
        if place and Path(place).expanduser().resolve() == run.path.resolve():
            raise UsageError(f"{key}={place} is this run's own folder; give the new run another name=")
        if place:
            others[key] = judge_run(RunFolder(Path(place).expanduser()))
    return others


class _Twins:
    """Finds twins in the `against` or the `anchor` run, and lists what has to be copied from there."""

    def __init__(self, key: str, other: JudgedRun, machine: str) -> None:
        self.key = key
        self.machine = machine
        self.cells = {cell.id: cell for cell in other.cells}
        self.run = RunFolder(other.cells[0].directory.parents[1])
        self.floor_ids = {entry.id: entry.floor_id for entry in self.run.manifest().entries}
        self.folders: dict[str, CellFolder] = {}
        self.hardware: dict[str, str] = {}

    def _copy(self, folder: CellFolder, measured_with: JudgedCell) -> str:
        name = f"{self.key}-{folder.path.name}-{digest(measured_with.result.finished_at)[:4]}"
        self.folders[name] = folder
        return name

    def add_to(self, entry: Entry, exam: QuestionSet) -> Entry:
        """A canary gets no twin: it has to be caught as a new cell would be, and not for being slower."""
        if entry.canary:
            return entry
        other = comparable_twin(entry.cell, entry.baseline_id is None, exam, list(self.cells.values()))
        if other is None:
            return entry
        twin_id = self._copy(self.run.cell(other.id), other)
        self.hardware[twin_id] = other.hardware
        twin = Twin(twin_id, other.verdict.status == "pass", other.hardware == self.machine)
        baseline = self.cells[other.baseline_id or other.id]
        twin = replace(twin, baseline_id=self._copy(self.run.cell(baseline.id), baseline))
        floor_id = self.floor_ids[baseline.id]
        if floor_id and self.run.reference(floor_id).path.is_dir() and "noise floor" not in baseline.verdict.detectors:
            twin = replace(twin, floor_id=self._copy(self.run.reference(floor_id), baseline))
        return replace(entry, twin=twin) if self.key == "against" else replace(entry, anchor=twin)


def _with_known_failures(entries: list[Entry], listed: Sequence[Listed]) -> list[Entry]:
    return [
        replace(entry, known_failure=next((known.failure for known in listed if known.matches(entry.cell)), None))
        for entry in entries
    ]


def _comparisons(entry: Entry) -> int:
    """A cell meets its baseline and its twins. A baseline meets its twins, and its noise floor meets theirs."""
    if entry.baseline_id is None:
        return 2 * len(entry.twins)
    return 1 + len(entry.twins)


def make_plan(config: SweepConfig, families: Sequence[BaselineGroup], overrides: Sequence[str]) -> SweepPlan:
    run = RunFolder(Path(config.runs_dir, config.name).expanduser())
    listed = read_known_failures(Path(config.known_failures).expanduser()) if config.known_failures else []
    others = _other_runs(config, run)
    cells = [member.cell for family in families for member in (family.baseline, *family.members)]
    edges = boundaries(cell.block_size for cell in cells if cell.block_size)
    by_dataset = {name: _workload(config, name, edges) for name in dict.fromkeys(cell.dataset for cell in cells)}
    notes = [FALLBACK_NOTE] if AUTO in by_dataset and by_dataset[AUTO].exam.dataset == BUILTIN else []

    entries, workloads, floors = [], {}, {}
    for family in families:
        workload = by_dataset[family.baseline.cell.dataset]
        exam_id, dataset = digest(asdict(workload.exam)), workload.exam.dataset
        workloads[exam_id] = workload
        asked = (exam_id, asdict(config.accuracy), asdict(config.probes), asdict(config.timing), edges)
        baseline, floor = (replace(cell, dataset=dataset) for cell in (family.baseline.cell, family.floor))
        baseline_id = folder_name("baseline", baseline, asked)
        floor_id = folder_name("floor", floor, baseline_id)
        floors[floor_id] = floor
        transformers_id = baseline_id.replace("baseline", "transformers") if config.transformers_reference else None
        entries.append(
            Entry(baseline_id, baseline, exam_id, family.baseline.overrides, None, floor_id, transformers_id)
        )
        for member in family.members:
            cell = replace(member.cell, dataset=dataset)
            cell_id = folder_name(label(cell), cell, baseline_id)
            entries.append(Entry(cell_id, cell, exam_id, member.overrides, baseline_id, canary=member.canary))

    machine = hardware(config.device_kind)
    folders: dict[str, CellFolder] = {}
    twin_hardware: dict[str, str] = {}
    for key, other in others.items():
        place = getattr(config, key)
        twins = _Twins(key, other, machine)
        entries = [twins.add_to(entry, workloads[entry.exam_id].exam) for entry in entries]
        if not twins.folders:
            raise UsageError(f"{key}={place} has no healthy cell with the axes of any cell of this grid")
        folders |= twins.folders
        twin_hardware |= twins.hardware
        if alone := [entry.id for entry in entries if key not in entry.twins and not entry.canary]:
            notes.append(f"No healthy twin in {place}, so not judged against it: {', '.join(alone)}.")
        if other.hardware != machine and not (config.cluster or config.cores):
            notes.append(f"{place} ran on other hardware ({other.hardware}), so speed is not gated.")
    entries = _with_known_failures(entries, listed)
    if idle := [known.failure.link for known in listed if not any(known.matches(entry.cell) for entry in entries)]:
        notes.append(f"Known failures that match no cell of this grid: {', '.join(idle)}")
    rules = Rules(
        margin_points=config.margin,
        require_accuracy=config.require == "accuracy",
        false_alarm_rate=config.false_alarm_rate,
        speed_margin_percent=config.speed_margin,
        comparisons=sum(map(_comparisons, entries)),
    )
    command = shlex.join(["kvharness", "sweep", *overrides])
    manifest = Manifest(
        config.name,
        now(),
        machine,
        command,
        rules,
        tuple(entries),
        config.against,
        tuple(notes),
        config.reports_dir,
        anchor=config.anchor,
    )
    reasons = refusals_for(config, [entry.cell for entry in entries])
    refusals = {entry.id: reason for entry, reason in zip(entries, reasons, strict=True) if reason}
    return SweepPlan(config, run, manifest, workloads, floors, folders, twin_hardware, refusals)
