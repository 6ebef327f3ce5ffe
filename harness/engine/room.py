"""Says whether further engines fit in memory beside those that are running."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.core.cell import Cell
from harness.core.serve_command import flag_value, settings_of
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment

GPU_SHARE = 0.92  # vLLM's default. An engine refuses to start unless its share of the GPU is free.
HEADROOM = 2  # The next engine may be larger than the one that was measured.
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def _resident_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def _free_bytes() -> int:
    """Also heeds a container's limit, which the machine's own figure ignores."""
    free = psutil.virtual_memory().available
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says `max`.
            free = min(free, int(path.read_text()) - _resident_bytes(psutil.Process()))
    return free


def host_has_room(deployment: Deployment, copies: int) -> bool:
    """Says whether so many more engines like this one fit in the host's memory."""
    size = sum(_resident_bytes(server.process) for server in deployment.servers)
    return HEADROOM * copies * size <= max(_free_bytes(), 0)


def gpu_has_room(cells: Sequence[Cell]) -> bool:
    """Says whether the cells together ask for no more of a GPU than one engine does by default."""
    shares = []
    for cell in cells:
        share = flag_value(settings_of(serve_command(cell)), "--gpu-memory-utilization")
        shares.append(float(share or GPU_SHARE))
    return sum(shares) <= GPU_SHARE
