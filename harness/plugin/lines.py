"""Measures with coverage.py which lines run in each process of an engine, by phase.

Triton's interpreter keeps a kernel's file and line numbers, so kernels are measured like any other code.
Each process listens on a socket of its own. It is sent the name of the next phase, and answers with what has run.
"""

import json
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.plugin import settings

START_UP = "start-up"
WARM_UP = "warm-up"  # Dummy batches, and the capture of graphs.
CHECKED = "checked"
IMPORTED = "imported"  # This lists files without lines, since most are imported before the measuring starts.

FIRST_LAUNCHES = 8

_measuring: Any = None
_launches: Counter[Hashable] = Counter()  # In this phase.
_launch_stride = 1


def _begin(phase: str) -> None:
    if _measuring:
        _measuring.switch_context(phase)
        _launches.clear()


def _lines_by_phase(watched: list[str]) -> dict[str, dict[str, list[int]]]:
    data = _measuring.get_data()
    phases: dict[str, dict[str, list[int]]] = {IMPORTED: {}}
    for phase in data.measured_contexts():
        data.set_query_context(phase)
        phases[phase] = {file: data.lines(file) or [] for file in data.measured_files()}
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(tuple(watched)):
            phases[IMPORTED][file] = []
    return phases


def _answer(listener: socket.socket, watched: list[str]) -> None:
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rw") as stream:
            _begin(stream.readline().strip())
            json.dump(_lines_by_phase(watched), stream)


def _listen(folder: str, watched: list[str]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/{os.urandom(4).hex()}.sock")
    listener.listen()
    threading.Thread(target=_answer, args=(listener, watched), daemon=True).start()


def install() -> None:
    """Starts measuring in this process, in the threads that it starts from now on, and in its forks."""
    global _measuring, _launch_stride
    folder, _launch_stride, watched = json.loads(os.environ[settings.WATCHED_LINES])
    sys.path.append(folder)  # It links to the harness's coverage.py, for a Python that has none.

    import coverage

    patterns = [f"{path}/*" if Path(path).is_dir() else path for path in watched]
    _measuring = coverage.Coverage(data_file=None, config_file=False, include=patterns)
    _measuring.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    _measuring.start()
    _begin(START_UP)
    _listen(folder, watched)
    os.register_at_fork(after_in_child=lambda: _listen(folder, watched))


@contextmanager
def warming_up() -> Iterator[None]:
    _begin(WARM_UP)
    yield
    _begin(START_UP)


def launch_sampled(kind: Hashable, launch: Callable[[], None]) -> None:
    """Measures the first launches of each kind and then a sample, since measuring halves the interpreter's speed."""
    _launches[kind] += 1
    if _launches[kind] <= FIRST_LAUNCHES or _launches[kind] % _launch_stride == 0:
        return launch()
    tracing = sys.gettrace()
    sys.settrace(None)
    try:
        return launch()
    finally:
        sys.settrace(tracing)
