"""Measures one entry of a plan, in a process and on devices of its own."""

import os
import signal
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import TypeAdapter

from harness.config.schema import SweepConfig
from harness.core.cell import Cell, Result
from harness.engine.build import hardware
from harness.engine.launchers import Launchers
from harness.evals.session import EvalWorkload
from harness.evals.tasks import scorer_for
from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.sweep.identity import engine_variables
from harness.sweep.plan import SweepPlan
from harness.sweep.runner import Runner
from harness.sweep.workers.jobs import JobFolder
from harness.sweep.workers.placement import on_hardware
from harness.sweep.workers.slots import confine, devices_for, fits, gpus_needed, reserve
from harness.util.files import write_atomic

# These describe one machine's installation or network, so a worker keeps its own.
MACHINE_VARIABLES = ("LD_", "CUDA_HOME", "CUDA_PATH", "GLOO_SOCKET", "NCCL_SOCKET", "NCCL_IB", "UCX_NET")


class DeviceError(Exception):
    pass


def _shared_variables() -> dict[str, str]:
    return {name: value for name, value in engine_variables().items() if not name.startswith(MACHINE_VARIABLES)}


@dataclass(frozen=True)
class JobSpec:
    """Holds a plan in a file, from which a worker on any machine rebuilds it."""

    config: SweepConfig
    run: Path
    manifest: Manifest
    floors: dict[str, Cell]
    twin_hardware: dict[str, str]
    refusals: dict[str, str]
    block_sizes: tuple[int, ...]
    clustered: bool
    # A cluster's workers do not inherit these two from the sweep.
    variables: dict[str, str]
    directory: Path

    @classmethod
    def of(cls, plan: SweepPlan) -> Self:
        return cls(
            config=replace(plan.config, cluster={}),  # It may hold credentials.
            run=plan.run.path.absolute(),
            manifest=plan.manifest,
            floors=plan.floors,
            twin_hardware=plan.twin_hardware,
            refusals=plan.refusals,
            block_sizes=next((workload.block_sizes for workload in plan.workloads.values()), ()),
            clustered=bool(plan.config.cluster),
            variables=_shared_variables(),
            directory=Path.cwd(),
        )

    def write(self, path: Path) -> None:
        write_atomic(path, TypeAdapter(JobSpec).dump_json(self))

    def plan(self, position: int) -> SweepPlan:
        """Rebuilds enough of the plan to run the entry at this position."""
        run = RunFolder(self.run)
        config = self.config
        entry = self.manifest.entries[position]
        workloads = {}
        if entry.checks.evaluation:
            questions = run.question_set(entry.exam_id)
            settings = (config.accuracy, config.probes, self.block_sizes)
            workloads[entry.exam_id] = EvalWorkload(questions, scorer_for(questions), *settings)
        return SweepPlan(config, run, self.manifest, workloads, self.floors, {}, self.twin_hardware, self.refusals)

    def adopt_surroundings(self) -> None:
        for name in _shared_variables():
            del os.environ[name]
        os.environ |= self.variables
        if self.directory.is_dir():
            os.chdir(self.directory)


@dataclass(frozen=True)
class _PostedProgress:
    """Hands the phases to the sweep, which reads the results from the run's folder."""

    jobs: JobFolder

    def say(self, phase: str) -> None:
        self.jobs.post_phase(phase)

    def started(self, name: str) -> None:
        pass

    def finished(self, name: str, status: str, result: Result, stored: bool) -> None:
        pass


def _take_devices(spec: JobSpec, position: int, locks: Path, held: ExitStack) -> None:
    """Locks enough devices for the cell and its baseline, since this worker may measure both."""
    entry = spec.manifest.entries[position]
    cell = entry.cell
    devices = devices_for(cell)
    count = spec.config.cores or len(devices)
    if cell.platform == "gpu":
        baseline = spec.manifest.baseline_of(entry)
        floor = spec.floors.get(str(baseline.floor_id), cell)
        count = max(gpus_needed(cell), gpus_needed(baseline.cell), gpus_needed(floor))
    if fits(devices, count):
        taken = held.enter_context(reserve(devices, count, locks))
        confine(cell.platform, taken)
    elif spec.clustered or len(devices) >= cell.gpus_needed:  # Or else it is `unsupported`.
        node = os.uname().nodename
        raise DeviceError(f"{node} offers no {count} devices of one kind; it has {len(devices)} in all")


def work(jobs: JobFolder, position: int) -> None:
    spec = TypeAdapter(JobSpec).validate_json(jobs.spec.read_bytes())
    spec.adopt_surroundings()
    plan = spec.plan(position)
    with ExitStack() as stack:
        _take_devices(spec, position, jobs.locks, stack)
        kind = hardware(plan.config.device_kind)
        jobs.place(position, kind)
        plan = on_hardware(plan, kind)
        entry = plan.manifest.entries[position]
        baseline = plan.manifest.baseline_of(entry)
        launchers = stack.enter_context(Launchers(plan.config.fork))
        runner = Runner(plan, launchers, _PostedProgress(jobs), confined=True)
        # The first worker on each kind of hardware measures its baseline, while the others wait.
        tried = jobs.path / f"{baseline.id}.tried"
        with FileLock(jobs.path / f"{baseline.id}.lock"):
            if not tried.exists():
                runner.run(baseline)
                tried.touch()
        if entry is not baseline:
            runner.run(entry)


def _end_with_parent() -> None:
    """Kills this process once its parent dies. The launcher then stops the engine."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work(JobFolder(Path(sys.argv[1])), int(sys.argv[2]))
