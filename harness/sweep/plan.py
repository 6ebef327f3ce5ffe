"""From a grid's cells to a manifest: questions loaded, folders named, twins found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from harness.analysis.earlier_run import EarlierRun, open_earlier_run
from harness.analysis.judging import count_comparisons
from harness.config.baselines import BaselineGroup
from harness.config.grid import Grid
from harness.config.known_failures import ListedFailure, read_known_failures
from harness.config.named_inputs import check_answer_length
from harness.config.schema import SweepConfig
from harness.config.vllm_gates.as_sweep import gate_of
from harness.core.cell import AUTO, Cell, Result
from harness.core.settings import BUILTIN, TRACER
from harness.engine.build import hardware
from harness.evals.probe_plan import boundaries
from harness.evals.session import Workload
from harness.evals.tasks import build_exam
from harness.store.records import Entry, Manifest
from harness.store.run import CellFolder, RunFolder
from harness.sweep.identity import fingerprints, folder_name, label
from harness.sweep.progress import Say, quiet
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
    """`workloads` are keyed by `Entry.exam_id`, `refusals` by entry id, and the other maps by reference id."""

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
        budget = self.config.budget_minutes
        if budget and spent.total_seconds() > 60 * budget:
            return Result("error", f"not run: budget_minutes={budget:g} was spent. The same command carries on")
        return None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _workloads_by_dataset(config: SweepConfig, groups: Sequence[BaselineGroup], say: Say) -> dict[str, Workload]:
    cells = [member.cell for group in groups for member in (group.baseline, *group.entries)]
    block_sizes = tuple(boundaries(cell.block_size for cell in cells if cell.block_size))
    folder = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    workloads = {}
    for dataset in dict.fromkeys(cell.dataset for cell in cells if cell.dataset != TRACER):
        say(f"Loading the questions (dataset={dataset})")
        questions, score = build_exam(dataset, folder, config.limit, config.accuracy)
        workloads[dataset] = Workload(questions, score, config.accuracy, config.probes, config.timing, block_sizes)
    return workloads


@dataclass
class _Draft:
    """A plan in the making. The fields are those of SweepPlan and Manifest."""

    config: SweepConfig
    hardware: str
    entries: list[Entry] = field(default_factory=list)
    workloads: dict[str, Workload] = field(default_factory=dict)
    floors: dict[str, Cell] = field(default_factory=dict)
    twin_folders: dict[str, CellFolder] = field(default_factory=dict)
    twin_hardware: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_tracers(self, entries: Sequence[Entry]) -> None:
        """Cells that serve only their tracer need no baseline."""
        for member in entries:
            cell_id = folder_name(label(member.cell), member.cell, asdict(self.config.tracer))
            self.entries.append(Entry(cell_id, member.cell, TRACER, member.overrides, canary=member.canary))

    def add_group(self, group: BaselineGroup, workload: Workload) -> None:
        check_answer_length(group, workload.exam.max_tokens, f" (from {workload.exam.dataset})")
        traced = self.config.tracer.enabled
        dataset = workload.exam.dataset  # What `auto` turned out to be.
        exam_id = digest(asdict(workload.exam))
        self.workloads[exam_id] = workload
        settings = (
            asdict(workload.accuracy),
            asdict(workload.probes),
            asdict(workload.timing),
            asdict(self.config.tracer),
        )
        baseline = replace(group.baseline.cell, dataset=dataset)
        baseline_id = folder_name("baseline", baseline, (exam_id, *settings, workload.block_sizes))
        floor = replace(group.floor, dataset=dataset)
        floor_id = folder_name("floor", floor, baseline_id)
        self.floors[floor_id] = floor
        entry = Entry(baseline_id, baseline, exam_id, group.baseline.overrides, floor_id=floor_id, traced=traced)
        if self.config.transformers_reference:
            entry = replace(entry, transformers_id=baseline_id.replace("baseline", "transformers"))
        self.entries.append(entry)
        for member in group.entries:
            cell = replace(member.cell, dataset=dataset)
            cell_id = folder_name(label(cell), cell, baseline_id)
            entry = Entry(cell_id, cell, exam_id, member.overrides, baseline_id, canary=member.canary, traced=traced)
            self.entries.append(entry)

    def add_twins(self, earlier: EarlierRun) -> None:
        for position, entry in enumerate(self.entries):
            questions = earlier.run.exam(TRACER) if entry.tracer_only else self.workloads[entry.exam_id].exam
            self.entries[position] = earlier.with_twin(entry, questions, self.hardware)
        if not earlier.folders_to_copy:
            raise UsageError(
                f"{earlier.key}={earlier.place} has no healthy cell with the axes of any cell of this grid"
            )
        self.twin_folders |= earlier.folders_to_copy
        self.twin_hardware |= earlier.twin_hardware
        self.notes += earlier.notes(self.entries)
        runs_here = not (self.config.cluster or self.config.cores)  # Otherwise only the workers know their hardware.
        if runs_here and earlier.judged.hardware != self.hardware:
            self.notes.append(
                f"{earlier.place} ran on other hardware ({earlier.judged.hardware}), so speed is not gated."
            )

    def add_known_failures(self, listed: Sequence[ListedFailure]) -> None:
        for position, entry in enumerate(self.entries):
            failure = next((known.failure for known in listed if known.matches(entry.cell)), None)
            self.entries[position] = replace(entry, known_failure=failure)
        unused = [known.failure.link for known in listed if not any(known.matches(e.cell) for e in self.entries)]
        if unused:
            self.notes.append(f"Known failures that match no cell of this grid: {', '.join(unused)}")


def make_plan(grid: Grid, say: Say = quiet) -> SweepPlan:
    config = grid.config
    run = RunFolder(Path(config.runs_dir, config.name).expanduser())
    # The user's files come first: lm-eval takes seconds to load, and a mistake should show at once.
    known_failures = read_known_failures(config.known_failures, grid.cells, grid.config_dir)
    earlier_runs = []
    for key, place in (("against", config.against), ("anchor", config.anchor)):
        if place:
            say(f"Reading {key}={place}")
            earlier_runs.append(open_earlier_run(key, place, run))
    workloads = _workloads_by_dataset(config, grid.groups, say)

    draft = _Draft(config, hardware(config.device_kind))
    if AUTO in workloads and workloads[AUTO].exam.dataset == BUILTIN:
        draft.notes.append(FALLBACK_NOTE)
    for group in grid.groups:
        draft.add_group(group, workloads[group.baseline.cell.dataset])
    draft.add_tracers([entry for entry in grid.entries if not entry.checks.evaluation])
    for earlier in earlier_runs:
        draft.add_twins(earlier)
    draft.add_known_failures(known_failures)

    rules = Rules(
        margin_points=config.margin,
        require_accuracy=config.require == "accuracy",
        false_alarm_rate=config.false_alarm_rate,
        speed_margin_percent=config.speed_margin,
        comparisons=max(sum(map(count_comparisons, draft.entries)), 1),
    )
    manifest = Manifest(
        name=config.name,
        started_at=now(),
        hardware=draft.hardware,
        command=grid.command,
        rules=rules,
        entries=tuple(replace(entry, fingerprints=fingerprints(entry.cell)) for entry in draft.entries),
        against=config.against,
        notes=tuple(draft.notes),
        reports_dir=config.reports_dir,
        anchor=config.anchor,
        gate=gate_of(config),
    )
    reasons = refusals_for(config, [entry.cell for entry in draft.entries], say)
    refusals = {entry.id: reason for entry, reason in zip(draft.entries, reasons, strict=True) if reason}
    return SweepPlan(
        config, run, manifest, draft.workloads, draft.floors, draft.twin_folders, draft.twin_hardware, refusals
    )
