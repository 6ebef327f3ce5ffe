"""Small engines side by side, each on cores of its own. Such an engine gains little from a second core."""

import multiprocessing
import os
from collections.abc import Callable, MutableMapping, Sequence
from typing import TypeVar

from threadpoolctl import threadpool_limits

from harness.config.grid import expand
from harness.engine.launchers import Launchers

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
MAX_LANES = 8  # Each takes about 3 GB.


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def lanes_for(overrides: Sequence[str], max_lanes: int = MAX_LANES) -> int:
    """Lanes divide the cores. They would all ask for the same GPU, so a GPU has one."""
    return 1 if expand(overrides).config.device_kind == "gpu" else max_lanes


def in_lanes(run: Callable[[Job, Launchers], Outcome], jobs: Sequence[Job], max_lanes: int) -> list[Outcome]:
    """Each lane takes the next job as soon as it is free. The outcomes are in the jobs' order."""
    lanes = min(max_lanes, len(usable_cores()), len(jobs))
    if lanes <= 1:
        with Launchers() as launchers:
            return [run(job, launchers) for job in jobs]

    forking = multiprocessing.get_context("fork")
    jobs_taken = forking.Value("i", 0)

    def lane(cores: list[int], outcomes: MutableMapping[int, Outcome]) -> None:
        os.sched_setaffinity(0, cores)
        os.environ["OMP_NUM_THREADS"] = str(len(cores))
        with threadpool_limits(len(cores)), Launchers() as launchers:
            while True:
                with jobs_taken.get_lock():
                    index = jobs_taken.value
                    jobs_taken.value += 1
                if index >= len(jobs):
                    return
                outcomes[index] = run(jobs[index], launchers)

    with forking.Manager() as manager:
        outcomes = manager.dict()
        shares = [usable_cores()[first::lanes] for first in range(lanes)]
        processes = [forking.Process(target=lane, args=(cores, outcomes)) for cores in shares]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            raise RuntimeError("a lane failed, with the error above")
        return [outcomes[index] for index in range(len(jobs))]
