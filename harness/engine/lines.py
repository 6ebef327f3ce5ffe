"""Asks every process of the running engines which lines of the watched files have run."""

import json
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from harness.plugin import settings
from harness.plugin.lines import CHECKED

TIMEOUT_S = 120
LAUNCH_STRIDE = 11

LinesByPhase = dict[str, dict[Path, set[int]]]


class LineWatch:
    """Measures the files and folders in `paths` in each engine that starts. `ran` is of the last check."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths: Sequence[Path] = ()
        self.launch_stride = LAUNCH_STRIDE  # One in so many launches of an interpreted kernel is measured.
        self.ran: LinesByPhase = defaultdict(dict)

    def server_env(self) -> dict[str, str]:
        if not self.paths:
            return {}
        if not self.folder.exists():
            self.folder.mkdir()
            library = find_spec("coverage")
            assert library and library.origin, "coverage.py is not installed"
            (self.folder / "coverage").symlink_to(Path(library.origin).parent)
        watched = [str(path.resolve()) for path in self.paths]
        return {settings.WATCHED_LINES: json.dumps([str(self.folder), self.launch_stride, watched])}

    def begin(self, phase: str) -> LinesByPhase:
        """Begins a phase, and returns the lines of each phase so far. Those of a process that has died are lost."""
        ran: LinesByPhase = defaultdict(dict)
        for address in self.folder.glob("*.sock"):
            with suppress(OSError, ValueError):
                for name, files in _ask(address, phase).items():
                    for file, lines in files.items():
                        ran[name].setdefault(Path(file), set()).update(lines)
        return ran

    @contextmanager
    def checked_steps(self) -> Iterator[None]:
        self.begin(CHECKED)
        yield
        self.ran = self.begin("unchecked")


def _ask(address: Path, phase: str) -> dict[str, dict[str, list[int]]]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_S)
        connection.connect(str(address))
        connection.sendall(f"{phase}\n".encode())
        with connection.makefile() as stream:
            return json.load(stream)
