"""Gives a cell its own devices, by file locks that the system frees when their holder dies."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from harness.core.cell import Cell
from harness.engine.devices import VISIBLE, visible_gpus

POLL_S = 0.2
PARALLEL_FLAGS = (
    "tensor[-_]parallel[-_]size|tp",
    "pipeline[-_]parallel[-_]size|pp",
    "data[-_]parallel[-_]size|dp",
    "prefill[-_]context[-_]parallel[-_]size|pcp",
)


@dataclass(frozen=True)
class Device:
    """Only devices of one `kind` work together."""

    token: str
    key: str
    kind: str


def _ranks(server: Cell) -> int:
    line = " ".join([f"-tp {server.tp} -pp {server.pp}", *server.args])
    ranks = 1
    for flag in PARALLEL_FLAGS:
        if sizes := re.findall(rf"(?:^| )--?(?:{flag})[ =](\d+)", line):
            ranks *= int(sizes[-1])  # As in vLLM, a flag's last value counts.
    return ranks


def gpus_needed(cell: Cell) -> int:
    """Counts the ranks of the cell's servers, also those that `engine.args` adds."""
    if prefill := cell.prefill_side:
        return _ranks(cell) + _ranks(prefill)
    return _ranks(cell)


def devices_for(cell: Cell) -> list[Device]:
    """Lists the GPUs, or the CPU cores, that this cell may take from."""
    if cell.platform == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        return [Device(str(core), f"core-{core}", "cpu") for core in cores]
    gpus = visible_gpus(cell.env.get(VISIBLE, cell.devices))
    return [Device(gpu.token, gpu.uuid, gpu.name) for gpu in gpus]


def _take(devices: Sequence[Device], count: int, locks: Path, held: ExitStack) -> list[Device]:
    """Locks `count` devices of one kind, or none."""
    for kind in dict.fromkeys(device.kind for device in devices):
        taken: list[Device] = []
        with ExitStack() as attempt:
            for device in devices:
                if device.kind != kind:
                    continue
                with suppress(Timeout):
                    attempt.enter_context(FileLock(locks / f"{device.key}.lock").acquire(timeout=0))
                    taken.append(device)
                if len(taken) == count:
                    held.enter_context(attempt.pop_all())
                    return taken
    return []


def fits(devices: Sequence[Device], count: int) -> bool:
    kinds = [device.kind for device in devices]
    return any(kinds.count(kind) >= count for kind in kinds)


@contextmanager
def reserve(devices: Sequence[Device], count: int, locks: Path) -> Iterator[list[Device]]:
    """Waits for `count` devices of one kind, which have to exist.

    A cell that needs several keeps others from passing it, or single cells could starve it.
    """
    locks.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        while True:
            with FileLock(locks / "queue.lock"):
                taken = _take(devices, count, locks, held)
                while not taken and count > 1:
                    time.sleep(POLL_S)
                    taken = _take(devices, count, locks, held)
            if taken:
                break
            time.sleep(POLL_S)
        yield taken


def confine(platform: str, devices: Sequence[Device]) -> None:
    """Restricts this process, and every engine that it starts, to these devices."""
    tokens = [device.token for device in devices]
    if platform == "cpu":
        os.sched_setaffinity(0, map(int, tokens))
        os.environ["OMP_NUM_THREADS"] = str(len(tokens))
    else:
        os.environ[VISIBLE] = ",".join(tokens)
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # This is the order of nvidia-smi.
