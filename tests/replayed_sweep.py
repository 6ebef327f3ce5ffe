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
from harness.sweep import plan, reuse, runner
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
)


class ReplayedSweep:
    """Works in the current folder, by a clock that moves a minute whenever it is read."""

    def __init__(self, cli, monkeypatch):
        self.cli = cli
        self.tracer = self.baseline_tracer = RIGHT_TRACE
        self.cell = HEALTHY
        self.launches = self.tracers = 0
        self.probed = []
        minutes = count()

        def now():
            return (datetime(2026, 3, 1, tzinfo=UTC) + timedelta(minutes=next(minutes))).isoformat()

        monkeypatch.setattr(plan, "now", now)
        monkeypatch.setattr(runner, "now", now)
        monkeypatch.setattr(reuse, "now", now)
        monkeypatch.setattr(runner, "run_evaluation", self._run_evaluation)
        monkeypatch.setattr(runner, "run_tracer", self._run_tracer)
        monkeypatch.setattr(Launchers, "launcher_for", lambda *_: None)
        # Plots take most of such a sweep's time.
        monkeypatch.setattr(write, "index_html", lambda overview: f"<title>kvharness: {overview.status}")

    def _run_evaluation(self, cell, workload, should_stop, launchers, log, *_):
        self.launches += 1
        role = log.parent.name.partition("-")[0]
        result = {"baseline": BASELINE, "floor": FLOOR}.get(role, self.cell)
        result = result() if callable(result) else result
        if workload.probes.enabled:
            self.probed.append(role)
            return result
        return replace(result, evidence=replace(result.evidence, waves=(), conditions=()))

    def _run_tracer(self, cell, settings, launchers, folder, *_):
        self.tracers += 1
        folder.log.write_text(f"tracer {self.tracers}")
        result = self.tracer if cell.block_size else self.baseline_tracer
        return result() if callable(result) else result

    def __call__(self, *overrides, cell=HEALTHY, tracer=RIGHT_TRACE, baseline_tracer=RIGHT_TRACE):
        """Returns the exit code. `cell` and `tracer` are the cell's results, or functions that give them."""
        self.cell, self.tracer, self.baseline_tracer = cell, tracer, baseline_tracer
        self.launches = self.tracers = 0
        self.probed = []
        return self.cli("sweep", *ONE_CELL, *overrides)[0]

    def started_at(self, name="default"):
        return json.loads(Path("runs", name, "run.json").read_text())["started_at"]
