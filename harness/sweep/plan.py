"""From families to a manifest: exams built, folders named, twins found."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from harness.cell import AUTO, Cell
from harness.engine.build import hardware
from harness.errors import UsageError
from harness.files import digest
from harness.measure.probe_plan import boundaries
from harness.measure.session import Workload
from harness.measure.settings import BUILTIN
from harness.measure.tasks import build_exam
from harness.outcome import JudgedCell
from harness.store.records import Entry, Manifest, Twin
from harness.store.run import CellFolder, RunFolder
from harness.sweep.families import Family
from harness.sweep.identity import folder_name, label
from harness.sweep.judging import judge_run
from harness.sweep.schema import SweepConfig
from harness.sweep.twins import find_twin
from harness.verdict.records import Rules

FALLBACK_NOTE = (
    f"gsm8k could not be reached, so this run used {BUILTIN}: generated problems whose scores are not gsm8k "
    "scores. Set GSM8K_DIR to run gsm8k."
)


@dataclass(frozen=True)
class Plan:
    """`workloads` are keyed by exam id, `floors` and `twin_folders` by reference id."""

    config: SweepConfig
    run: RunFolder
    manifest: Manifest
    workloads: dict[str, Workload]
    floors: dict[str, Cell]
    twin_folders: dict[str, CellFolder]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _workload(config: SweepConfig, dataset: str, block_sizes: Sequence[int]) -> Workload:
    folder = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    exam, score = build_exam(dataset, folder, config.limit, config.accuracy)
    return Workload(exam, score, config.accuracy, config.probes, config.timing, tuple(block_sizes))


def _with_twins(
    entries: list[Entry], others: Sequence[JudgedCell], same_hardware: bool
) -> tuple[list[Entry], dict[str, CellFolder]]:
    paired, folders = [], {}
    for entry in entries:
        if other := find_twin(entry.cell, entry.baseline_id is None, others):
            twin = Twin(
                f"against-{other.id}-{digest(other.result.finished_at)[:4]}",
                other.verdict.status == "pass",
                same_hardware,
            )
            entry, folders[twin.id] = replace(entry, twin=twin), CellFolder(other.directory)
        paired.append(entry)
    return paired, folders


def make_plan(config: SweepConfig, families: Sequence[Family], overrides: Sequence[str]) -> Plan:
    run = RunFolder(Path(config.runs_dir, config.name).expanduser())
    against = RunFolder(Path(config.against).expanduser()) if config.against else None
    if against and against.path.resolve() == run.path.resolve():
        raise UsageError(f"against={config.against} is this run's own folder; give the new run another name=")
    other_run = judge_run(against) if against else None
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
            entries.append(
                Entry(folder_name(label(cell), cell, baseline_id), cell, exam_id, member.overrides, baseline_id)
            )

    machine, twin_folders = hardware(config.device_kind), dict[str, CellFolder]()
    if other_run:
        entries, twin_folders = _with_twins(entries, other_run.cells, other_run.hardware == machine)
        if not twin_folders:
            raise UsageError(f"against={config.against} has no healthy cell with the axes of any cell of this grid")
        if alone := [entry.id for entry in entries if not entry.twin]:
            notes.append(f"No healthy twin in {config.against}, so judged within this run only: {', '.join(alone)}.")
        if other_run.hardware != machine:
            notes.append(f"{config.against} ran on other hardware ({other_run.hardware}), so speed is not gated.")
    rules = Rules(
        margin_points=config.margin,
        require_accuracy=config.require == "accuracy",
        false_alarm_rate=config.false_alarm_rate,
        speed_margin_percent=config.speed_margin,
        comparisons=sum((entry.baseline_id is not None) + (entry.twin is not None) for entry in entries),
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
    )
    return Plan(config, run, manifest, workloads, floors, twin_folders)
