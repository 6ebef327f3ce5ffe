"""Plans a grid: loads the questions, names the folders, and adds baselines and twins."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from harness.analysis.earlier_run import EarlierRun, open_earlier_run
from harness.analysis.judging import count_comparisons
from harness.config.baselines import BaselineGroup
from harness.config.grid import Grid
from harness.config.known_failures import BUILTIN, ListedFailure, read_known_failures
from harness.config.named_inputs import check_answer_length
from harness.config.parallelism import stays_local
from harness.config.schema import SweepConfig
from harness.config.vllm_gates import gate_of
from harness.core.cell import Cell, Result
from harness.engine.build import gpus, hardware
from harness.engine.interpreted import too_slow_for_questions
from harness.engine.logs import read_log
from harness.engine.preflight import declared_refusals
from harness.evals.probe_plan import boundaries
from harness.evals.session import EvalWorkload
from harness.evals.tasks import build_question_set
from harness.store.records import Entry, Manifest
from harness.store.run import CellFolder, RunFolder
from harness.sweep.identity import fingerprints, folder_name, label
from harness.util.errors import UsageError
from harness.util.files import digest
from harness.util.text import last_lines
from harness.verdict.records import Rules

Say = Callable[[str], None]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Launch:
    """Describes one start of an engine for an entry, and the folder that holds its result."""

    role: Literal["tracer", "cell", "baseline", "floor", "transformers"]
    entry: Entry
    cell: Cell
    folder: CellFolder

    @property
    def name(self) -> str:
        if self.role == "tracer" and self.entry.checks.evaluation:
            return f"{self.entry.id} (tracer)"
        return self.folder.path.name

    def error(self, reason: str) -> Result:
        log_tail = last_lines(read_log(self.folder.log))
        return Result("error", reason, log_tail=log_tail, finished_at=now())


@dataclass(frozen=True)
class SweepPlan:
    config: SweepConfig
    run: RunFolder
    manifest: Manifest
    workloads: dict[str, EvalWorkload]  # By `Entry.exam_id`.
    floors: dict[str, Cell]  # By `Entry.floor_id`.
    twin_folders: dict[str, CellFolder] = field(default_factory=dict)  # By `Twin.id`.
    twin_hardware: dict[str, str] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # By `Entry.id`.

    def tracer_launch(self, entry: Entry) -> Launch:
        return Launch("tracer", entry, entry.cell, self.run.tracer(entry))

    def evaluation_launches(self, entry: Entry) -> Iterator[Launch]:
        """Yields them one by one: a baseline gets its references only once it has been measured."""
        folder = self.run.cell(entry.id)
        if entry.baseline_id:
            yield Launch("cell", entry, entry.cell, folder)
        if not entry.is_baseline:
            return
        yield Launch("baseline", entry, entry.cell, folder)
        if folder.summary().state != "measured":
            return
        if entry.floor_id:
            floor = self.floors[entry.floor_id]
            yield Launch("floor", entry, floor, self.run.reference(entry.floor_id))
        if entry.transformers_id:
            folder = self.run.reference(entry.transformers_id)
            yield Launch("transformers", entry, entry.cell, folder)

    def launches(self, entry: Entry) -> Iterator[Launch]:
        if entry.checks.tracer:
            yield self.tracer_launch(entry)
        yield from self.evaluation_launches(entry)

    def count_launches(self) -> int:
        launches = 0
        for entry in self.manifest.entries:
            launches += entry.checks.tracer + entry.checks.evaluation
            launches += bool(entry.floor_id) + bool(entry.transformers_id)
        return launches

    def seconds_left(self) -> float | None:
        if not self.config.budget_minutes:
            return None
        spent = datetime.now(UTC) - datetime.fromisoformat(self.manifest.started_at)
        return 60 * self.config.budget_minutes - spent.total_seconds()

    @property
    def spent_budget(self) -> str:
        return f"budget_minutes={self.config.budget_minutes:g} was spent. The same command carries on"

    def result_without_launch(self, entry: Entry) -> Result | None:
        """Returns the result of an entry for which no engine is to be started."""
        if entry.id in self.refusals:
            return Result("unsupported", self.refusals[entry.id])
        seconds_left = self.seconds_left()
        if seconds_left is not None and seconds_left <= 0:
            return Result("error", f"not run: {self.spent_budget}")
        return None

    def store_inputs(self) -> None:
        for exam_id, workload in self.workloads.items():
            self.run.save_question_set(exam_id, workload.question_set)
        for twin_id, folder in self.twin_folders.items():
            self.run.reference(twin_id).copy_from(folder)


class _PlanBuilder:
    """Collects the parts of a plan."""

    def __init__(self, grid: Grid, say: Say) -> None:
        self.grid = grid
        self.config = grid.config
        self.say = say
        self.hardware = hardware(grid.config.device_kind)
        self.entries: list[Entry] = []
        self.workloads: dict[str, EvalWorkload] = {}
        self.floors: dict[str, Cell] = {}
        self.twin_folders: dict[str, CellFolder] = {}
        self.twin_hardware: dict[str, str] = {}
        self.notes: list[str] = []
        self._exam_ids: dict[str, str] = {}  # By the name of the dataset.

    def add_tracer(self, entry: Entry) -> None:
        """Adds a cell that has no evaluation, and so needs no baseline."""
        cell_id = folder_name(label(entry.cell), entry.cell, asdict(self.config.tracer))
        self.entries.append(replace(entry, id=cell_id))

    def _load_questions(self, dataset: str) -> str:
        config = self.config
        self.say(f"Loading the questions (dataset={dataset})")
        folder = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
        questions, score = build_question_set(dataset, folder, config.limit, config.accuracy)
        asked_sizes = [cell.block_size for cell in self.grid.cells if cell.block_size]
        block_sizes = tuple(boundaries(asked_sizes))
        exam_id = digest(asdict(questions))
        settings = (config.accuracy, config.probes, block_sizes)
        self.workloads[exam_id] = EvalWorkload(questions, score, *settings)
        return exam_id

    def add_group(self, group: BaselineGroup) -> None:
        """Adds a baseline with its noise floor, and the cells that are compared with it."""
        config = self.config
        asked_for = group.baseline.cell.dataset
        if asked_for not in self._exam_ids:
            self._exam_ids[asked_for] = self._load_questions(asked_for)
        exam_id = self._exam_ids[asked_for]
        workload = self.workloads[exam_id]
        dataset = workload.question_set.dataset  # For a YAML file, this is the name of its task.
        check_answer_length(group, workload.question_set.max_tokens, f" (from {dataset})")

        sections = (config.accuracy, config.probes, config.timing, config.tracer)
        settings = [asdict(section) for section in sections]
        cell = replace(group.baseline.cell, dataset=dataset)
        baseline_id = folder_name("baseline", cell, exam_id, settings, workload.block_sizes)
        floor = replace(group.floor, dataset=dataset)
        floor_id = folder_name("floor", floor, baseline_id)
        self.floors[floor_id] = floor
        baseline = replace(group.baseline, id=baseline_id, cell=cell, exam_id=exam_id, floor_id=floor_id)
        if config.transformers_reference:
            baseline = replace(baseline, transformers_id=baseline_id.replace("baseline", "transformers"))
        self.entries.append(baseline)

        for entry in group.entries:
            cell = replace(entry.cell, dataset=dataset)
            cell_id = folder_name(label(cell), cell, baseline_id)
            entry = replace(entry, id=cell_id, cell=cell, exam_id=exam_id, baseline_id=baseline_id)
            self.entries.append(entry)

    def _can_restart(self, earlier: EarlierRun, entry: Entry) -> bool:
        """Says whether the build of the entry's twin is still as it was, so that the two can be timed in turns.

        A stored run names a program to start, so only one from this sweep's own `runs_dir` is trusted.
        """
        is_ours = earlier.run.path.resolve().parent == Path(self.config.runs_dir).expanduser().resolve()
        if not (is_ours and entry.twin and entry.checks.evaluation and self.config.timing.concurrency):
            return False
        twin = earlier.entries[earlier.folders_to_copy[entry.twin.id].path.name]
        if twin.cell == entry.cell and twin.cell.platform == "gpu":  # Its starts would cost minutes, for a ratio of 1.
            return False
        try:
            return fingerprints(twin.cell) == twin.fingerprints
        except UsageError:  # Its Python is gone.
            return False

    def add_twins(self, earlier: EarlierRun) -> None:
        for position, entry in enumerate(self.entries):
            if entry.checks.evaluation:
                questions = self.workloads[entry.exam_id].question_set
            else:
                questions = earlier.run.question_set(entry.exam_id)
            entry = earlier.with_twin(entry, questions, self.hardware)
            if earlier.key == "against" and entry.twin and self._can_restart(earlier, entry):
                entry = replace(entry, twin=replace(entry.twin, restartable=True))
            self.entries[position] = entry
        if not earlier.folders_to_copy:
            place = f"{earlier.key}={earlier.place}"
            raise UsageError(f"{place} has no healthy cell with the axes of any cell of this grid")
        self.twin_folders |= earlier.folders_to_copy
        self.twin_hardware |= earlier.twin_hardware
        self.notes += earlier.notes(self.entries)
        # On a cluster, or with `cores`, only the workers know their hardware.
        runs_here = not (self.config.cluster or self.config.cores)
        if runs_here and earlier.judged.hardware != self.hardware:
            theirs = earlier.judged.hardware
            self.notes.append(f"{earlier.place} ran on other hardware ({theirs}), so speed is not gated.")

    def add_known_failures(self, listed: list[ListedFailure]) -> None:
        unused = list(listed)
        for position, entry in enumerate(self.entries):
            matching = [known for known in listed if known.matches(entry.cell)]
            failures = tuple(known.failure for known in matching)
            self.entries[position] = replace(entry, known_failures=failures)
            unused = [known for known in unused if known not in matching]
        if unused and self.config.known_failures != BUILTIN:
            links = ", ".join(known.failure.link for known in unused)
            self.notes.append(f"Known failures that match no cell of this grid: {links}")

    def refusals(self) -> dict[str, str]:
        """Finds the cells that the backends declare unsupported, so that they cost no GPU time."""
        config = self.config
        cells = [entry.cell for entry in self.entries]
        gpu_is_known = config.compute_capability or (stays_local(config) and len(set(gpus())) == 1)
        if config.device_kind == "gpu" and gpu_is_known:
            self.say("Asking the engine's backends which cells they support")
            reasons = declared_refusals(cells, config.compute_capability)
        else:  # On a CPU, a refused start costs less than the question.
            reasons = [too_slow_for_questions(cell) for cell in cells]
        return {entry.id: reason for entry, reason in zip(self.entries, reasons, strict=True) if reason}

    def manifest(self, command: str) -> Manifest:
        config = self.config
        rules = Rules(
            margin_points=config.margin,
            require_accuracy=config.require == "accuracy",
            false_alarm_rate=config.false_alarm_rate,
            speed_margin_percent=config.speed_margin,
            comparisons=max(sum(map(count_comparisons, self.entries)), 1),
        )
        return Manifest(
            name=config.name,
            started_at=now(),
            hardware=self.hardware,
            command=command,
            rules=rules,
            entries=tuple(replace(entry, fingerprints=fingerprints(entry.cell)) for entry in self.entries),
            against=config.against,
            notes=tuple(self.notes),
            reports_dir=config.reports_dir,
            anchor=config.anchor,
            gate=gate_of(config),
        )


def make_plan(grid: Grid, command: str, say: Say) -> SweepPlan:
    config = grid.config
    run = RunFolder(Path(config.runs_dir, config.name).expanduser())
    # The user's files come first: lm-eval takes seconds to load, and a mistake should show at once.
    known_failures = read_known_failures(config.known_failures, grid.cells, grid.config_dir)
    earlier_runs = []
    for key, place in (("against", config.against), ("anchor", config.anchor)):
        if place:
            say(f"Reading {key}={place}")
            earlier_runs.append(open_earlier_run(key, place, run))

    draft = _PlanBuilder(grid, say)
    for group in grid.groups:
        draft.add_group(group)
    for entry in grid.entries:
        if not entry.checks.evaluation:
            draft.add_tracer(entry)
    for earlier in earlier_runs:
        draft.add_twins(earlier)
    draft.add_known_failures(known_failures)
    return SweepPlan(
        config,
        run,
        draft.manifest(command),
        draft.workloads,
        draft.floors,
        draft.twin_folders,
        draft.twin_hardware,
        draft.refusals(),
    )
