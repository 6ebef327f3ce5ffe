"""The tracer's speed targets. Commands are timed whole, from the shell, and nothing is kept for a later run."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.tracer.table import Table
from harness.analysis.judging import judge_run
from harness.models.layers import AttentionLayer
from harness.store.run import RunFolder
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.model.tokens import VOCABULARY_SIZE

SOUND = ("pass", "unsupported")  # The default grid has one cell that is refused by design.
MAX_CELL_S = 20
MAX_SHARE_OF_SWEEP = 1 / 3
MAX_RERUN_S = 60
ORACLE_CONTEXT = 8192
ORACLE_STEPS = (512, 2048, 8192)
MAX_GROWTH_OVER_LINEAR = 1.25
USER_BACKEND = """\
from harness.plugin.cpu.backends import SdpaBackend


class Backend(SdpaBackend):
    edit = {edit}
"""


def _add(table: Table, what: str, figure: str, target: str, met: bool) -> None:
    table.rows.append([what, figure, target])
    if not met:
        table.misses.append(f"{what}: {figure}")


def _timed(table: Table, folder: Path, command: str, overrides: Sequence[str]) -> float:
    places = [f"runs_dir={folder / 'runs'}", f"reports_dir={folder / 'reports'}"]
    words = [sys.executable, "-m", "harness", command, "platform=cpu", *places, *overrides]
    started = time.monotonic()
    if code := subprocess.run(words, stdout=sys.stderr).returncode:
        table.misses.append(f"`{command}` exited with {code}")
    return time.monotonic() - started


def grid(table: Table, folder: Path, overrides: Sequence[str]) -> None:
    verify_s = _timed(table, folder, "verify", overrides)
    cells = judge_run(RunFolder(folder / "runs" / "verify")).cells
    table.misses += [f"{cell.id}: {cell.verdict.status}" for cell in cells if cell.verdict.status not in SOUND]
    if seconds := [cell.result.trace.seconds for cell in cells if cell.result.trace]:
        figure = f"{min(seconds):.1f} to {max(seconds):.1f} s in {len(seconds)} cells"
        _add(table, "a cell, once its server is up", figure, f"{MAX_CELL_S} s", max(seconds) <= MAX_CELL_S)

    sweep_s = _timed(table, folder, "sweep", overrides)
    share = verify_s / sweep_s
    figure = f"{share:.2f}: {verify_s:.0f} s against {sweep_s:.0f} s"
    what = "the default grid's `verify`, over its `sweep`"
    _add(table, what, figure, f"{MAX_SHARE_OF_SWEEP:.2f}", share <= MAX_SHARE_OF_SWEEP)


def rerun(table: Table, folder: Path, overrides: Sequence[str]) -> None:
    source = folder / "source"
    source.mkdir()
    cell = ["backend=edited.Backend", f"engine.env.PYTHONPATH={source}", "block_size=16", "padding=none", *overrides]
    for edit in range(2):
        (source / "edited.py").write_text(USER_BACKEND.format(edit=edit))
        seconds = _timed(table, folder, "verify", cell)
    what = "`verify` of one cell, after an edit to its backend"
    _add(table, what, f"{seconds:.0f} s", f"{MAX_RERUN_S} s", seconds < MAX_RERUN_S)


def grows_linearly(steps: Sequence[int], costs: Sequence[float]) -> bool:
    """No count of steps costs much more a step than a smaller count does."""
    per_step = np.divide(costs, steps)
    return bool((per_step <= MAX_GROWTH_OVER_LINEAR * np.minimum.accumulate(per_step)).all())


def _seconds_a_call(compute: Callable[[], object], calls: int) -> float:
    with threadpool_limits(1):  # As in a cell on a small machine.
        return min(repeat(compute, number=calls, repeat=2)) / calls


def oracle(table: Table, *_: object) -> None:
    """The steps are spread evenly over the context, so that their mean length stays the same.

    Every trial has as many steps in all: the best of short trials would be luckier than the best of long ones.
    """
    layer = AttentionLayer(heads=9, kv_heads=3, head_size=64, value_size=64)
    tracer = Tracer(TracerSpec((layer,) * 4, max_tokens=ORACLE_CONTEXT))
    sequence = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=ORACLE_CONTEXT)
    seconds = []
    megabytes = []
    for steps in ORACLE_STEPS:
        stride = ORACLE_CONTEXT // steps
        compute = partial(tracer.exact, sequence, np.arange(stride - 1, ORACLE_CONTEXT, stride))
        seconds.append(_seconds_a_call(compute, calls=max(ORACLE_STEPS) // steps))
        tracemalloc.start()
        compute()
        megabytes.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()

    counts = " / ".join(f"{steps:,}" for steps in ORACLE_STEPS)
    for name, costs, unit in (("time", seconds, "s"), ("peak memory", megabytes, "MB")):
        what = f"the oracle's {name} for {counts} steps in a context of {ORACLE_CONTEXT:,}"
        figure = " / ".join(f"{cost:.3g}" for cost in costs)
        _add(table, what, f"{figure} {unit}", "linear", grows_linearly(ORACLE_STEPS, costs))


TIMINGS = (oracle, rerun, grid)


def measure(sample: int | None, overrides: Sequence[str]) -> Table:
    table = Table("Speed", ["what", "figure", "target"])
    for timing in TIMINGS[:sample]:
        with tempfile.TemporaryDirectory() as folder:
            timing(table, Path(folder), overrides)
    table.notes.append("Commands are timed whole, imports included. The default sweep verifies its cells too.")
    return table
