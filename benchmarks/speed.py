"""The speed targets. Each part times the real command, in folders of its own, and prints a table."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.by_hand import run_by_hand
from benchmarks.common import print_table
from harness.analysis.judged_run import JudgedRun
from harness.analysis.judging import judge_run
from harness.config.grid import expand, trigger_overrides
from harness.store.run import RunFolder

KVHARNESS = (sys.executable, "-m", "harness")
COLLAPSE = "kernel-block-size"
QUICK = {
    "`--help`": (["--help"], 0),
    "`sweep --dry-run`": (["sweep", "--dry-run"], 0),
    "a refused config": (["sweep", "padding=aling"], 2),
}


class Row(NamedTuple):
    what: str
    figure: str
    target: str
    met: bool


@dataclass(frozen=True)
class Timed:
    """`own_cpu_s` is the harness's process alone, without its engines, from its first launch to its end."""

    run: JudgedRun
    wall_s: float
    own_cpu_s: float


def _sweep(folder: Path, overrides: Sequence[str]) -> Timed:
    run = RunFolder(folder / "runs" / "default")
    cpu_s = []
    started = time.monotonic()
    places = [f"runs_dir={folder / 'runs'}", f"reports_dir={folder / 'reports'}"]
    process = psutil.Popen([*KVHARNESS, "sweep", *places, *overrides], stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if (run.path / "run.json").exists():
                times = process.cpu_times()
                cpu_s.append(times.user + times.system)
        time.sleep(0.1)
    wall_s = time.monotonic() - started
    return Timed(judge_run(run), wall_s, cpu_s[-1] - cpu_s[0])


def grid(folder: Path, overrides: Sequence[str]) -> list[Row]:
    """Twice: as it comes, and without tracers and probes, which the script has no counterpart of."""
    lines = ["dataset=gsm8k", "padding=none", *overrides]
    ours = _sweep(folder, lines)
    bare = _sweep(folder / "bare", [*lines, "tracer.enabled=false", "probes.enabled=false"])
    cells = [cell for cell in ours.run.cells if cell.result.state == "measured"]
    seconds, answers = run_by_hand(expand(lines).config, cells, folder)

    same = []
    for cell, by_hand in zip(cells, answers, strict=True):
        our_texts = {sample.prompt_hash: sample.completion.text for sample in cell.result.evidence.samples}
        same += [our_texts.get(sample.prompt_hash) == sample.completion.text for sample in by_hand.samples]

    ratio = ours.wall_s / seconds.total()
    bare_ratio = bare.wall_s / seconds.total()
    own_share = ours.own_cpu_s / ours.wall_s
    codes = [ours.run.exit_code, bare.run.exit_code]
    by_tool = ", ".join(f"`{tool}` {spent} s" for tool, spent in seconds.items())
    figure = f"{ratio:.2f}: {ours.wall_s:.0f} s against {seconds.total()} s ({by_tool})"
    figure += f"; {sum(same)} of {len(same)} answers the same"
    return [
        Row(f"{len(cells)} engines, share of the script's time", figure, "0.5", ratio <= 0.5),
        Row("the same without tracers", f"{bare_ratio:.2f}: {bare.wall_s:.0f} s", "0.5", bare_ratio <= 0.5),
        Row("that grid is healthy", f"exit codes {codes}", "0", not any(codes)),
        Row("the harness's own work", f"{own_share:.1%}: {ours.own_cpu_s:.1f} s of CPU", "5%", own_share < 0.05),
    ]


def collapse(folder: Path, overrides: Sequence[str]) -> list[Row]:
    """The full pass is the baseline's. The broken cell is then timed alone, as a whole command."""
    trigger = trigger_overrides(COLLAPSE, expand(overrides).config.device_kind)
    backend = next(line for line in trigger if line.startswith("backend=") and line != "backend=auto")
    lines = ["dataset=gsm8k", "limit=null", "timing=none", "probes.enabled=false", f"baseline.{backend}", *trigger]
    lines += ["tracer.enabled=false", f"fault={COLLAPSE}", *overrides]
    baseline, broken = _sweep(folder, lines).run.cells
    (broken.directory / "result.json").unlink()
    again = _sweep(folder, lines)
    full_s = baseline.result.seconds
    called = again.run.cells[1]
    figure = (
        f"{full_s / again.wall_s:.0f} times: {again.wall_s:.0f} s, after {len(called.result.evidence.samples)} "
        f"question(s), against {full_s:.0f} s for {len(baseline.result.evidence.samples):,}"
    )
    met = called.verdict.status == "regression" and full_s >= 10 * again.wall_s
    return [Row("a collapse is called sooner", figure, "10 times", met)]


def answers_at_once(_: Path, overrides: Sequence[str]) -> list[Row]:
    rows = []
    for name, (words, code) in QUICK.items():
        times = []
        codes = set()
        for _repeat in range(5):
            started = time.monotonic()
            codes.add(subprocess.run([*KVHARNESS, *words, *overrides], capture_output=True).returncode)
            times.append(time.monotonic() - started)
        rows.append(Row(name, f"{median(times):.2f} s", "2 s", median(times) < 2 and codes == {code}))
    return rows


def _module(name: str, *_: object) -> list[Row]:
    code = subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
    return [Row(name, "the table above", "", code == 0)]


PARTS: dict[str, Callable[[Path, Sequence[str]], list[Row]]] = {
    "commands": answers_at_once,
    "client": partial(_module, "client"),
    "scale": partial(_module, "scale"),
    "grid": grid,
    "collapse": collapse,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    rows = []
    for part in args.only or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            rows += PARTS[part](Path(folder), args.overrides)
    table = ([what, figure, target, "met" if met else "**MISS**"] for what, figure, target, met in rows)
    print_table(["what", "figure", "target", ""], table)
    return int(not all(row.met for row in rows))


if __name__ == "__main__":
    sys.exit(main())
