"""Times a cell against its references, which are its baseline and its twin.

Where all fit in memory, they are up together and take turns. Otherwise they are started one after the other, in an
order that is reversed each time. Either way each batch of the cell has a counterpart with the same requests.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.core.cell import Cell
from harness.core.evidence import BASELINE, Evidence, TimedBatch
from harness.core.settings import ALTERNATING_STARTS, KEPT_STARTS, STARTS_SIDE_BY_SIDE, TimingSettings
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment, serve
from harness.engine.launchers import Launchers
from harness.engine.room import gpu_has_room, host_has_room
from harness.engine.server import StartFailure, Timeouts
from harness.evals.timing import take_turns

OWN = ""  # Stands for the cell itself among the names of its references.


class Standby:
    """Holds running engines by their name and the number of their start, so that a baseline's cells share them."""

    def __init__(self, launchers: Launchers, timeouts: Timeouts) -> None:
        self.launchers = launchers
        self.timeouts = timeouts
        self.running: dict[tuple[str, int], tuple[Deployment, ExitStack]] = {}

    def adopt(self, name: str, deployment: Deployment, stop: ExitStack) -> None:
        self.running[name, 0] = deployment, stop.pop_all()

    def get(self, name: str, start: int, cell: Cell, log: Path) -> Deployment:
        """Starts the engine unless it is running. Raises StartFailure."""
        if (name, start) in self.running:
            deployment, _ = self.running[name, start]
            if deployment.responsive:
                return deployment
            self.stop(name, start)
        stop = ExitStack()
        deployment = stop.enter_context(serve(serve_command(cell), self.launchers, log, self.timeouts))
        self.running[name, start] = deployment, stop
        return deployment

    def stop(self, name: str, start: int) -> None:
        if (name, start) in self.running:
            _, stop = self.running.pop((name, start))
            stop.close()

    def stop_all(self, but: str | None = None) -> None:
        with ExitStack() as stopping:  # An interrupt while one stops leaves no other running.
            for name, start in self.running:
                if name != but:
                    stopping.callback(self.stop, name, start)


@dataclass
class Turns:
    """Collects the timings of one cell. A baseline's engines stay up for the next cell if there is room."""

    cell: Cell
    references: Mapping[str, Cell]
    settings: TimingSettings
    standby: Standby
    folder: Path
    say: Callable[[str], None]
    is_baseline: bool = False
    side_by_side: bool = True
    batches: list[TimedBatch] = field(default_factory=list)
    given_up: set[str] = field(default_factory=set)

    def begin(self, own: Deployment) -> tuple[TimedBatch, ...]:
        """Times the engine that has answered the cell's questions, and returns its batches."""
        to_start = [name for name in self.references if (name, 0) not in self.standby.running]
        self.side_by_side = host_has_room(own, len(to_start))
        if self.cell.platform == "gpu" and self.references:
            self.side_by_side &= gpu_has_room([self.cell, *self.references.values()])
        self._time_own(own, 0)
        return self._batches_of_cell()

    def keep(self, own: Deployment, stop: ExitStack) -> None:
        """Takes over a baseline's engine, which would otherwise stop."""
        if self.is_baseline and self.batches and self._may_stay(own):
            self.standby.adopt(BASELINE, own, stop)

    def finish(self, evidence: Evidence) -> Evidence:
        """Makes the further starts once the first engine has stopped. Raises StartFailure if the cell's fails."""
        starts = self.settings.starts or (STARTS_SIDE_BY_SIDE if self.side_by_side else ALTERNATING_STARTS)
        for start in range(starts):
            order = [OWN]
            if not self.side_by_side:
                order += self.references
            if start % 2:
                order.reverse()
            for name in order:
                if not self._has_failed() and self.given_up != set(self.references):
                    self._start_and_time(name, start)
        theirs = tuple(batch for batch in self.batches if batch.reference not in (OWN, *self.given_up))
        own = self._batches_of_cell()
        return replace(evidence, timings=own, reference_timings=theirs, side_by_side=self.side_by_side)

    def _batches_of_cell(self) -> tuple[TimedBatch, ...]:
        return tuple(batch for batch in self.batches if batch.reference == OWN)

    def _has_failed(self) -> bool:
        return any(batch.error for batch in self._batches_of_cell())

    def _may_stay(self, engine: Deployment) -> bool:
        return self.side_by_side and self.cell.platform == "cpu" and host_has_room(engine, 1)

    def _start_and_time(self, name: str, start: int) -> None:
        if name != OWN:
            self._time(self._started([name], start), start)
        elif start > 0:
            self._time_own(self.standby.get(OWN, start, self.cell, self._log("cell", start)), start)
            self.standby.stop(OWN, start)

    def _time_own(self, own: Deployment, start: int) -> None:
        engines = {OWN: own}
        if self.side_by_side:
            engines |= self._started(list(self.references), start)
        self._time(engines, start)

    def _log(self, name: str, start: int) -> Path:
        return self.folder / f"timing-{name}-{start + 1}.log"

    def _started(self, names: list[str], start: int) -> dict[str, Deployment]:
        engines = {}
        for name in names:
            try:
                if name not in self.given_up:
                    engines[name] = self.standby.get(name, start, self.references[name], self._log(name, start))
            except StartFailure as failure:
                self._give_up(name, str(failure))
        return engines

    def _give_up(self, name: str, cause: str) -> None:
        """Goes on without a reference, whose failure is not the cell's."""
        self.given_up.add(name)
        self.say(f"not timed against {name}, which failed: {cause}")

    def _time(self, engines: Mapping[str, Deployment], start: int) -> None:
        if not engines:
            return
        names = " and ".join(name or "the cell" for name in engines)
        self.say(f"timing {names}, start {start + 1}")
        endpoints = [engine.endpoint for engine in engines.values()]
        for name, batches in zip(engines, asyncio.run(take_turns(endpoints, self.settings, start)), strict=True):
            self.batches += [replace(batch, reference=name) for batch in batches]
            if name == OWN:
                continue
            if error := next((batch.error for batch in batches if batch.error), None):
                self._give_up(name, error)
            if error or name != BASELINE or start >= KEPT_STARTS or not self._may_stay(engines[name]):
                self.standby.stop(name, start)
