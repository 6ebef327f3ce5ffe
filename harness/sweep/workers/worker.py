"""The process that measures one entry of a plan, on devices of its own."""

import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from harness.engine.build import hardware
from harness.engine.launchers import Launchers
from harness.sweep.progress import Silent
from harness.sweep.runner import Runner
from harness.sweep.workers.job_spec import JobSpec, read_brief
from harness.sweep.workers.jobs import JobFolder
from harness.sweep.workers.placement import on_hardware
from harness.sweep.workers.slots import confine, devices_for, fits, gpus_needed, reserve


class DeviceError(Exception):
    pass


def _end_with_parent() -> None:
    """Standard input closes when the parent dies. The engine launcher then stops the engine."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def _take_devices(spec: JobSpec, position: int, locks: Path, held: ExitStack) -> None:
    """Enough for the baseline too, which this worker measures if its kind of hardware has none yet."""
    entry = spec.manifest.entries[position]
    cell = entry.cell
    baseline = spec.manifest.baseline_of(entry)
    devices = devices_for(cell)
    count = spec.config.cores or len(devices)
    if cell.platform == "gpu":
        count = max(map(gpus_needed, (cell, baseline.cell, spec.floors.get(str(baseline.floor_id), cell))))
    if fits(devices, count):
        confine(cell.platform, held.enter_context(reserve(devices, count, locks)))
    elif spec.clustered or len(devices) >= cell.tp:  # Otherwise the cell is refused for want of GPUs.
        raise DeviceError(f"{os.uname().nodename} offers no {count} devices of one kind; it has {len(devices)} in all")


def work(jobs: JobFolder, position: int) -> None:
    spec = read_brief(jobs.brief)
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
        runner = Runner(plan, launchers, Silent(), confined=True, say=jobs.post_phase)
        # The first worker on each kind of hardware measures the baseline there. The others wait for it.
        tried = jobs.path / f"{baseline.id}.tried"
        with FileLock(tried.with_suffix(".lock")):
            if not tried.exists():
                runner.measure(baseline)
                tried.touch()
        if entry is not baseline:
            runner.measure(entry)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work(JobFolder(Path(sys.argv[1])), int(sys.argv[2]))
