"""Measures what else uses an engine's cores and GPUs, by the accounts of Linux and nvidia-smi."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.core.evidence import Contention

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
THROTTLED_UNITS_S = {"throttled_usec": 1e-6, "throttled_time": 1e-9}  # Of cgroup v2 and v1.
GPU_QUERY = ("nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader")
GPU_QUERY_TIMEOUT_S = 60


@dataclass(frozen=True)
class _Counters:
    """Holds running totals. `waited_s` is by thread, since threads come and go."""

    clock_s: float
    busy_s: float
    stolen_s: float
    idle_s: float
    own_s: float
    throttled_s: float
    waited_s: dict[str, float]


class ContentionMeter:
    """Measures from its creation to `read`, and does nothing in between that could disturb a timing."""

    def __init__(self, server_pids: tuple[int, ...], gpu_uuids: tuple[str, ...] = ()) -> None:
        self.server_pids = server_pids
        self.gpu_uuids = gpu_uuids
        self.start: _Counters | None = None
        if not server_pids:
            return
        with suppress(psutil.Error):
            processes = _own_processes(server_pids)
            self.cores = {core for process in processes for core in process.cpu_affinity()}
            self.gpu_processes = other_gpu_processes(processes, gpu_uuids)
            self.start = _counters(processes, self.cores, server_pids[0])

    def read(self) -> Contention | None:
        """Returns None for servers that are not ours or have died, and where the kernel keeps no accounts."""
        start = self.start
        if start is None:
            return None
        try:
            processes = _own_processes(self.server_pids)
            end = _counters(processes, self.cores, self.server_pids[0])
        except psutil.Error:
            return None
        if not end.busy_s + end.idle_s:
            return None
        waits_s = [total - start.waited_s.get(thread, 0) for thread, total in end.waited_s.items()]
        gpu_counts = [self.gpu_processes, other_gpu_processes(processes, self.gpu_uuids)]
        gpu_processes = max(count or 0 for count in gpu_counts)
        gpu_unknown = None in gpu_counts and not gpu_processes
        return Contention(
            cores=len(self.cores),
            elapsed_s=end.clock_s - start.clock_s,
            busy_s=end.busy_s - start.busy_s,
            own_s=end.own_s - start.own_s,
            waited_s=sum(waits_s) if waits_s else None,
            stolen_s=end.stolen_s - start.stolen_s,
            throttled_s=end.throttled_s - start.throttled_s,
            gpu_processes=None if gpu_unknown else gpu_processes,
        )


def _own_processes(server_pids: tuple[int, ...]) -> set[psutil.Process]:
    processes = {psutil.Process(os.getpid())}
    for server in map(psutil.Process, server_pids):
        processes.update([server, *server.children(recursive=True)])
    return processes


def _counters(processes: set[psutil.Process], cores: set[int], engine_pid: int) -> _Counters:
    waited_s = _run_queue_waits_s(processes)
    throttled_s = _throttled_s(engine_pid)
    own_s = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # Its time has gone to its parent's children.
            used = process.cpu_times()
            own_s += used.user + used.system + used.children_user + used.children_system
    # psutil's list of cores has no gaps for those that are offline, so its indices are not the cores' numbers.
    rows = [line.split() for line in (PROC / "stat").read_text().splitlines()]
    names = {f"cpu{core}" for core in cores}
    ticks = [map(int, row[1:9]) for row in rows if row[0] in names]
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    busy_s = idle_s = stolen_s = 0.0
    for user, nice, system, idle, _iowait, _irq, _softirq, steal in ticks:
        busy_s += (user + nice + system) * tick_s  # Interrupts are left out: our own traffic causes them.
        idle_s += idle * tick_s
        stolen_s += steal * tick_s
    return _Counters(time.perf_counter(), busy_s, stolen_s, idle_s, own_s, throttled_s, waited_s)


def _run_queue_waits_s(processes: set[psutil.Process]) -> dict[str, float]:
    waits_s = {}
    for process in processes:
        with suppress(OSError):
            for thread in (PROC / str(process.pid) / "task").iterdir():
                with suppress(OSError):
                    _ran_ns, waited_ns, _slices = (thread / "schedstat").read_text().split()
                    waits_s[thread.name] = int(waited_ns) / 1e9
    return waits_s


def _throttled_s(pid: int) -> float:
    """Sums the time lost to quotas, which may be set on the process's cgroup or on any above it."""
    stat_files = []
    with suppress(OSError):
        for line in (PROC / str(pid) / "cgroup").read_text().splitlines():
            _hierarchy, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                stat_files += [CGROUPS / controllers / level / "cpu.stat" for level in (group, *group.parents)]
    throttled_s = 0.0
    for stat_file in stat_files:
        with suppress(OSError):
            for line in stat_file.read_text().splitlines():
                name, _, value = line.partition(" ")
                if name in THROTTLED_UNITS_S:
                    throttled_s += int(value) * THROTTLED_UNITS_S[name]
    return throttled_s


def other_gpu_processes(own: set[psutil.Process], gpu_uuids: tuple[str, ...]) -> int | None:
    """Counts the others that compute on the engine's GPUs. Returns None if there is no telling."""
    if not gpu_uuids:
        return 0
    try:
        listed = subprocess.run(GPU_QUERY, capture_output=True, text=True, timeout=GPU_QUERY_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    pids_by_gpu: dict[str, list[str]] = {}
    for line in listed.stdout.splitlines():
        uuid, _, pid = line.partition(",")
        pids_by_gpu.setdefault(uuid, []).append(pid.strip())
    own_pids = {str(process.pid) for process in own}
    used = [pids for pids in pids_by_gpu.values() if own_pids.intersection(pids)]
    if used:
        return len(set().union(*used) - own_pids)
    # In a container nvidia-smi may give the host's process ids. A GPU's only process is then the engine's.
    counts = [len(pids) for uuid, pids in pids_by_gpu.items() if uuid in gpu_uuids]
    return 0 if set(counts) == {1} else None
