"""A sweep's progress: a line as each phase starts and as each step ends, and a live line on a terminal."""

from collections.abc import Callable
from statistics import fmean
from typing import Protocol

from rich.console import Console
from rich.status import Status
from rich.text import Text

from harness.core.cell import Result
from harness.store.records import Manifest

Say = Callable[[str], None]  # Is told each phase as it starts.


def quiet(_phase: str) -> None:
    pass


class Progress(Protocol):
    def started(self, name: str) -> None: ...
    def finished(self, name: str, outcome: str, result: Result, stored: bool) -> None: ...


class Silent:
    def started(self, name: str) -> None:
        pass

    def finished(self, name: str, outcome: str, result: Result, stored: bool) -> None:
        pass


class ConsoleProgress:
    def __init__(self, manifest: Manifest, console: Console, width: int = 1) -> None:
        self.console = console
        self.width = width
        self.total = 0
        for entry in manifest.entries:
            self.total += 1 + entry.traced + bool(entry.floor_id) + bool(entry.transformers_id)
        self.done = 0
        self.seconds: list[float] = []
        self.status = Status("", console=console)

    def _estimate(self) -> str:
        left_s = fmean(self.seconds or [0]) * max(0, self.total - self.done) / self.width
        return f", about {max(1, round(left_s / 60))} min left" if left_s else ""

    def started(self, name: str) -> None:
        self.status.update(Text(f"[{self.done + 1}/{self.total}] {name}{self._estimate()}"))
        self.status.start()

    def finished(self, name: str, outcome: str, result: Result, stored: bool) -> None:
        self.status.stop()
        self.done += 1
        if result.state == "measured" and result.seconds:
            self.seconds.append(result.seconds)
        took = "stored" if stored else f"{result.seconds:.0f} s{self._estimate()}"
        self.console.print(Text(f"[{self.done}/{self.total}] {name}: {outcome} ({took})"), soft_wrap=True)
