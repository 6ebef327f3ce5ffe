"""One cell through `verify`, and what came of it. Outcomes are kept until the code changes, so a part can resume."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from benchmarks.common import as_sweep, sweep
from benchmarks.lanes import in_lanes, lanes_for
from benchmarks.tracer.injected.base import FIRED
from benchmarks.tracer.injected.catalogue import overrides_of
from benchmarks.tracer.injected.misread import PLACE_FILE, Misread, Place
from harness.analysis.judged_run import JudgedCell
from harness.config.grid import expand
from harness.engine.build import PACKAGE
from harness.engine.launchers import Launchers
from harness.engine.stamps import code_stamp
from harness.store.run import CellFolder
from harness.util.errors import UsageError
from harness.util.files import digest, write_atomic

ONE_CELL = ("platform=cpu", "dtype=bfloat16", "backend=sdpa", "block_size=16", "padding=none")


@dataclass(frozen=True)
class Trial:
    """`label` must tell apart cells whose overrides are the same. `place` is what their backend misreads."""

    label: str
    overrides: Sequence[str]
    place: Place | None = None

    @classmethod
    def misread(cls, place: Place, overrides: Sequence[str]) -> "Trial":
        return cls(" ".join(map(str, astuple(place))), [*overrides_of(Misread), *overrides], place)


@dataclass(frozen=True)
class Outcome:
    """`margin` is the largest error over the bound. `triggered` says that an injected backend's fault occurred."""

    status: str
    reason: str = ""
    margin: float = 0.0
    false_hit: bool = False
    triggered: bool = False
    steps: int = 0
    seconds: float = 0.0
    seconds_to_alarm: float | None = None
    hypothesis: str | None = None
    layers: Sequence[int] = ()
    kv_heads: Sequence[int] = ()
    block: int | None = None

    @property
    def ran(self) -> bool:
        return self.status in ("pass", "regression")

    @property
    def caught(self) -> bool:
        """An alarm before the fault has occurred is a false one."""
        return self.status == "regression" and self.triggered


def outcome_of(cell: JudgedCell) -> Outcome:
    trace = cell.result.trace
    if trace is None:
        return Outcome(cell.verdict.status, cell.verdict.reason)
    fault = trace.fault
    log = CellFolder(cell.directory).log
    return Outcome(
        status=cell.verdict.status,
        reason=cell.verdict.reason,
        margin=trace.largest_error / trace.bound,
        false_hit=bool(trace.false_hits),
        triggered=cell.cell.faulty or (log.exists() and FIRED in log.read_text(errors="replace")),
        steps=trace.steps,
        seconds=trace.seconds,
        seconds_to_alarm=trace.seconds_to_alarm,
        hypothesis=fault.hypothesis if fault else None,
        layers=list(fault.layers) if fault else [],
        kv_heads=list(fault.kv_heads) if fault else [],
        block=fault.block if fault else None,
    )


class Cells:
    """Each cell's run and report stay in `folder`. One that failed is kept too: a second try would hide it."""

    def __init__(self, folder: Path, overrides: Sequence[str] = (), max_lanes: int = 1) -> None:
        if len(expand(as_sweep(*ONE_CELL, *overrides)).entries) != 1:
            raise UsageError("an override may have only one value here")
        self.folder = folder.absolute()
        self.overrides = overrides
        self.max_lanes = lanes_for(as_sweep(*ONE_CELL, *overrides), max_lanes)
        self.code = [code_stamp(PACKAGE), code_stamp(Path(__file__).with_name("injected"))]
        self.folder.mkdir(parents=True, exist_ok=True)

    def verify(self, trials: Sequence[Trial]) -> list[Outcome]:
        missing = {self._kept(trial): trial for trial in trials if not self._kept(trial).exists()}
        in_lanes(self._measure, list(missing.values()), self.max_lanes)
        return [Outcome(**json.loads(self._kept(trial).read_text())) for trial in trials]

    def _lines(self, trial: Trial) -> list[str]:
        return [*ONE_CELL, *trial.overrides, *self.overrides]

    def _kept(self, trial: Trial) -> Path:
        words = re.sub(r"[^A-Za-z0-9]+", "-", trial.label).lstrip("-")[:48]
        return self.folder / f"{words}-{digest([trial.label, self._lines(trial), self.code])[:8]}.json"

    def _measure(self, trial: Trial, launchers: Launchers) -> None:
        kept = self._kept(trial)
        lines = [f"name={kept.stem}", f"runs_dir={self.folder / 'runs'}", f"reports_dir={self.folder / 'reports'}"]
        if trial.place:
            place_file = self.folder / f"place-{os.getpid()}.json"
            write_atomic(place_file, json.dumps(asdict(trial.place)))
            lines.append(f"engine.env.{PLACE_FILE}={place_file}")
        (cell,) = sweep(as_sweep(*self._lines(trial), *lines), launchers).cells
        write_atomic(kept, json.dumps(asdict(outcome_of(cell))))
        print(f"{kept.stem}: {cell.verdict.status}: {cell.verdict.reason}", file=sys.stderr)
