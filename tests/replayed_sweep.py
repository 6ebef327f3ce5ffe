"""The real `kvharness sweep` without an engine: each launch gets the answers that an engine once gave."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

from harness.core.cell import Result
from harness.core.trace import Trace
from harness.engine.launchers import Launchers
from harness.kinds.attention import AttentionLayer
from harness.report import write
from harness.store.run import CellFolder
from harness.sweep import plan, runner
from harness.tracer.model.spec import TracerSpec
from tests.conftest import FIXTURES

STORED = FIXTURES / "format-1"
BASELINE = CellFolder(next(STORED.glob("cells/baseline-*"))).load()
FLOOR = CellFolder(next(STORED.glob("references/floor-*"))).load()
HEALTHY = CellFolder(next(STORED.glob("cells/paged-*-9eb4aff5"))).load()
BROKEN = CellFolder(next(STORED.glob("cells/paged-*-fault-*"))).load()
_TRACE = Trace(
    TracerSpec((AttentionLayer(2, 1, 8, 8),)).to_json(), 0, 1.0, prefill_steps=99, decode_steps=99, complete=True
)
RIGHT_TRACE = Result("measured", trace=_TRACE)
WRONG_TRACE = Result("measured", trace=replace(_TRACE, wrong_steps=5, largest_error=9.0))
ONE_CELL = (
    "platform=cpu",
    "dataset=builtin-word-problems",
    "limit=2",
    "accuracy.shots=1",
    "accuracy.max_tokens=12",
    "backend=paged",
    "block_size=32",
    "padding=none",
    "tracer.enabled=false",
)


class ReplayedSweep:
    """Works in the current folder, by a clock that moves a minute whenever it is read."""

    def __init__(self, cli, monkeypatch):
        self.cli = cli
        minutes = count()

        def now():
            return (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(minutes=next(minutes))).isoformat()

        monkeypatch.setattr(plan, "now", now)
        monkeypatch.setattr(runner, "now", now)
        monkeypatch.setattr(runner, "run_cell", self._run_cell)
        monkeypatch.setattr(Launchers, "launcher_for", lambda *_: None)
        # Plots take most of such a sweep's time.
        monkeypatch.setattr(write, "index_html", lambda overview: f"<title>kvharness: {overview.status}")

    def _run_cell(self, cell, workload, should_stop, launchers, log, timeouts):
        self.launches += 1
        if log.parent.name.startswith("baseline"):
            return BASELINE
        if log.parent.name.startswith("floor"):
            return FLOOR
        return self.cell() if callable(self.cell) else self.cell

    def __call__(self, *overrides, cell=HEALTHY):
        """The exit code. `cell` is the result of the cell, or a function that gives it."""
        self.cell = cell
        self.launches = 0
        return self.cli("sweep", *ONE_CELL, *overrides)[0]

    def started_at(self, name="default"):
        return json.loads(Path("runs", name, "run.json").read_text())["started_at"]
