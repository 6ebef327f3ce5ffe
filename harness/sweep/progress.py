"""Prints a line as each phase starts and each launch ends, and a live line on a terminal."""

from statistics import fmean
from typing import Protocol

from rich.console import Console
from rich.status import Status
from rich.text import Text

from harness.core.cell import Result


class Progress(Protocol):
    def say(self, phase: str) -> None: ...
    def started(self, name: str) -> None: ...
    def finished(self, name: str, status: str, result: Result, stored: bool) -> None: ...


class ConsoleProgress:
    def __init__(self, console: Console) -> None:
        self.console = console
        self.live_line = Status("", console=console)
        self.launches = 0
        self.at_once = 1
        self.done = 0
        self.seconds: list[float] = []

    def say(self, phase: str) -> None:
        self.console.print(Text(phase, style="dim"), soft_wrap=True)

    def started(self, name: str) -> None:
        self.live_line.update(Text(f"[{self.done + 1}/{self.launches}] {name}{self._time_left()}"))
        self.live_line.start()

    def finished(self, name: str, status: str, result: Result, stored: bool) -> None:
        self.live_line.stop()
        self.done += 1
        if result.state == "measured" and result.seconds:
            self.seconds.append(result.seconds)
        took = f"{result.seconds:.0f} s{self._time_left()}"
        if stored:
            took = "stored"
        line = f"[{self.done}/{self.launches}] {name}: {status} ({took})"
        self.console.print(Text(line), soft_wrap=True)

    def _time_left(self) -> str:
        waiting = self.launches - self.done
        if waiting <= 0 or not self.seconds:
            return ""
        minutes = fmean(self.seconds) * waiting / self.at_once / 60
        return f", about {max(1, round(minutes))} min left"
