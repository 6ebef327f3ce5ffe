"""Lists the GPUs that this process may use."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    """Names a GPU: `token` selects it in CUDA_VISIBLE_DEVICES, and `uuid` is the same in every container."""

    token: str
    uuid: str
    driver: str
    name: str


@cache
def _installed(program: str) -> tuple[Gpu, ...]:
    query = [program, "--query-gpu=index,uuid,driver_version,name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [line.split(", ", 3) for line in listed.splitlines()]
    return tuple(Gpu(*row) for row in rows if len(row) == 4)


def visible_gpus(selection: str | None = None) -> tuple[Gpu, ...]:
    """Lists the GPUs that `selection` or CUDA_VISIBLE_DEVICES names. As in CUDA, an unknown name ends the list."""
    program = shutil.which("nvidia-smi")
    installed = _installed(program) if program else ()
    selection = os.getenv(VISIBLE) if selection is None else selection
    if selection is None or not installed:
        return installed
    chosen = []
    for token in map(str.strip, selection.split(",")):
        named = (gpu for gpu in installed if gpu.token == token or (len(token) > 4 and gpu.uuid.startswith(token)))
        if token.startswith("MIG-"):  # A slice is a device of its own, which this query does not list.
            chosen.append(replace(installed[0], token=token, uuid=token, name=f"{installed[0].name} (MIG)"))
        elif gpu := next(named, None):
            chosen.append(gpu)
        else:
            break
    return tuple(chosen)


def driver() -> str | None:
    return next((gpu.driver for gpu in visible_gpus()), None)
