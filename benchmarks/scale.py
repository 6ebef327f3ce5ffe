"""Time and memory of `kvharness report` on a stored run as heavy as one from a GPU.

The target is 30 s and 2 GB for 200 cells of 1,319 questions, and no worse than linear beyond. Memory is the
sum of the RSS of the command and its workers, which counts the pages that they share several times.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import print_table
from benchmarks.synthetic_run import write_run

TARGET_CELLS = 200
TARGET_S = 30
TARGET_BYTES = 2e9
TARGET_PAGE_BYTES = 10e6
MAX_CELLS = 10_000
SAMPLE_S = 0.1
COLUMNS = ("cells", "with a twin", "stored, GB", "wall, s", "CPU, s", "peak RSS, GB", "index.html, MB", "target")


def _children_cpu_s() -> float:
    return os.times().children_user + os.times().children_system


def _measure(cells: int, twin_share: float, scratch: Path) -> tuple[list[object], bool]:
    run = write_run(scratch / "scale", cells, twin_share)
    out = scratch / "report"
    entries = run.manifest().entries
    twins = [run.reference(entry.twin.id) for entry in entries if entry.twin]
    folders = twins + [run.cell(entry.id) for entry in entries]
    stored_bytes = sum(folder.evidence_bytes for folder in folders)
    command = [sys.executable, "-m", "harness", "report", str(run.path), "--out", str(out)]
    peak_bytes = 0
    earlier_cpu_s = _children_cpu_s()
    start = time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(SAMPLE_S)
    wall_s = time.perf_counter() - start
    cpu_s = _children_cpu_s() - earlier_cpu_s
    if not (out / "index.html").exists():
        raise SystemExit(f"kvharness report ended with {process.returncode} and no report")
    judged = json.loads((out / "status.json").read_text())["cells"]
    for entry, cell in zip(entries, judged, strict=True):
        broken = (run.cell(entry.id).path / "samples.jsonl").samefile(run.reference("bad").path / "samples.jsonl")
        if cell["status"] != ("regression" if broken else "pass"):
            raise SystemExit(f"{entry.id} was judged {cell['status']}: {cell['reason']}")
    page_bytes = (out / "index.html").stat().st_size
    shares = (wall_s / TARGET_S, peak_bytes / TARGET_BYTES, page_bytes / TARGET_PAGE_BYTES)
    met = max(shares) < max(1, cells / TARGET_CELLS)
    figures = (stored_bytes / 1e9, wall_s, cpu_s, peak_bytes / 1e9, page_bytes / 1e6)
    return [cells, len(twins), *(f"{figure:.3g}" for figure in figures), "met" if met else "missed"], met


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[TARGET_CELLS], help="2000 is the tenfold check")
    parser.add_argument("--twins", type=float, default=0.25, help="the share of cells with an `against` twin")
    args = parser.parse_args(argv)
    if not (all(1 <= cells <= MAX_CELLS for cells in args.cells) and 0 <= args.twins <= 1):
        parser.error(f"--cells takes 1 to {MAX_CELLS}, and --twins 0 to 1")
    results = []
    for cells in args.cells:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(_measure(cells, args.twins, Path(scratch)))
    print_table(COLUMNS, [row for row, _ in results])
    return int(not all(met for _, met in results))


if __name__ == "__main__":
    sys.exit(main())
