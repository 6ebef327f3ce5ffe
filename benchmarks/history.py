"""History on simulated nights: false steps, steps found, and the time that 365 nights of 50 cells take to load."""

import argparse
import json
import math
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import islice, product
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from harness.core.cell import Cell, Result
from harness.core.evidence import Question, QuestionSet
from harness.history.findings import Shift, steps_of
from harness.history.metrics import METRICS
from harness.history.runs import Run
from harness.history.series import Point, Series
from harness.store.figures import Figures, save_figures
from harness.store.records import Entry, Manifest
from harness.store.run import RunFolder
from harness.verdict.records import Rules

NIGHTS = 365
CELLS = 50
QUESTIONS = 1319
HARDWARE = "simulated GPU"
FLOOR_NATS = 0.01
FLIP_RATE = 0.04
BUILD_NIGHTS = 30
ACCURACY, DIVERGENCE, TTFT, THROUGHPUT = (metric.key for metric in METRICS)
Year = dict[str, np.ndarray]


@dataclass(frozen=True)
class Noise:
    """Of timings: a relative standard deviation, the share that lasts a night, and nights 1.3 to 2 times slower."""

    spread: float
    carried: float = 0.0
    slow_nights: float = 0.0
    deterministic: bool = False  # Answers and logprobs change only with the build.


NOISES = {
    "2% timing noise; answers change only with a monthly build": Noise(0.02, deterministic=True),
    "3% timing noise": Noise(0.03),
    "3%, and 1% of nights much slower": Noise(0.03, slow_nights=0.01),
    "5%, half of it lasting into the next night": Noise(0.05, carried=0.5),
    "10% timing noise": Noise(0.10),
}
USUAL = Noise(0.03, slow_nights=0.01)
SHIFTS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "accuracy, 1 point": (ACCURACY, lambda values: values - 0.01),
    "accuracy, 3 points": (ACCURACY, lambda values: values - 0.03),
    "accuracy, 10 points": (ACCURACY, lambda values: values - 0.10),
    "divergence, 3 times": (DIVERGENCE, lambda values: values * 3),
    "divergence, 10 times": (DIVERGENCE, lambda values: values * 10),
    "TTFT, 5%": (TTFT, lambda values: values * 1.05),
    "TTFT, 15%": (TTFT, lambda values: values * 1.15),
    "throughput, 25%": (THROUGHPUT, lambda values: values * 0.75),
}


def healthy_year(rng: np.random.Generator, noise: Noise, nights: int = NIGHTS) -> Year:
    def slowness() -> np.ndarray:
        logs = rng.normal(0, noise.spread, nights)
        for night in range(1, nights):
            logs[night] = noise.carried * logs[night - 1] + math.sqrt(1 - noise.carried**2) * logs[night]
        return np.exp(logs) * np.where(rng.random(nights) < noise.slow_nights, rng.uniform(1.3, 2, nights), 1)

    draw = np.arange(nights) // (BUILD_NIGHTS if noise.deterministic else 1)
    # Each wavering question is a coin toss, so two draws differ in FLIP_RATE of all answers.
    wavering = round(2 * FLIP_RATE * QUESTIONS)
    return {
        ACCURACY: (1000 + rng.binomial(wavering, 0.5, nights)[draw]) / QUESTIONS,
        DIVERGENCE: FLOOR_NATS * rng.lognormal(0, 0.2, nights)[draw],
        TTFT: 40 * slowness(),
        THROUGHPUT: 3000 / slowness(),
    }


def _figures(year: Year, night: int) -> Figures:
    accuracy, nats, ttft_ms, rate = (float(year[metric.key][night]) for metric in METRICS)
    return Figures("pass", HARDWARE, "", str(night), False, False, QUESTIONS, accuracy, nats, FLOOR_NATS, ttft_ms, rate)


def _manifest(night: int, entries: tuple[Entry, ...]) -> Manifest:
    started = datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=night)
    return Manifest(f"{started:%Y-%m-%d}", started.isoformat(), HARDWARE, "kvharness sweep", Rules(), entries)


def _steps(year: Year) -> list[Shift]:
    entry = Entry("cell", Cell("model", "gpu", "gsm8k"), "exam")
    run = Run(RunFolder(Path()), _manifest(0, (entry,)), datetime.now(UTC), {})
    points = tuple(Point(run, entry, _figures(year, night)) for night in range(len(year[ACCURACY])))
    return steps_of(Series("cell", HARDWARE, points, len(points) - 1))


def false_steps(rng: np.random.Generator, grids: int) -> Iterator[tuple[object, ...]]:
    for name, noise in NOISES.items():
        states = [step.state for _ in range(grids * CELLS) for step in _steps(healthy_year(rng, noise))]
        confirmed = len(states) - states.count("unconfirmed")
        yield name, *(f"{n / grids:.2f}" for n in (confirmed, states.count("standing"), states.count("unconfirmed")))


def detected_steps(rng: np.random.Generator, trials: int) -> Iterator[tuple[object, ...]]:
    for name, (key, shift) in SHIFTS.items():
        row = []
        for good, bad in ((5, 2), (60, 1), (60, 2), (60, 5), (300, 65)):
            detected = 0
            on_the_right_night = 0
            for _ in range(trials):
                year = healthy_year(rng, USUAL, good + bad)
                year[key][good:] = shift(year[key][good:])
                standing = [step for step in _steps(year) if step.state == "standing"]
                first_bad_nights = [step.first for step in standing if step.metric and step.metric.key == key]
                detected += bool(first_bad_nights)
                on_the_right_night += good in first_bad_nights
            row.append(f"{detected / trials:.0%} ({on_the_right_night / trials:.0%})" if detected else "0")
        yield name, *row


def store_year(root: Path, rng: np.random.Generator) -> None:
    """Indices, caches and each result.json; the last night's cells whole. Four cells slow down on night 300."""
    backends = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")
    grid = islice(product((16, 32, 64, 128), ("none", "align"), ("integrated", "stock"), backends), CELLS - 1)
    base = Cell("org/model", "gpu", "gsm8k")
    entries = [Entry("baseline-0", base, "exam")]
    for size, padding, allocator, backend in grid:
        cell = replace(base, backend=backend, block_size=size, padding=padding, allocator=allocator)
        words = (f"backend={backend}", f"block_size={size}", f"padding={padding}", f"allocator={allocator}")
        entries.append(Entry(f"{backend}-b{size}-{padding}-{allocator}-0", cell, "exam", words, "baseline-0"))
    years = {entry.id: healthy_year(rng, USUAL) for entry in entries}
    for entry in entries:
        if (entry.cell.backend, entry.cell.block_size) == ("FLASHINFER", 64):
            years[entry.id][THROUGHPUT][300:] *= 0.75
    model = RunFolder(root / ".model").cell("cell")
    model.save(Result("measured", log_tail="x" * 6000))
    for night in range(NIGHTS):
        manifest = _manifest(night, tuple(entries))
        run = RunFolder(root / "nightly" / manifest.name)
        run.save_manifest(manifest)
        for entry in entries:
            run.cell(entry.id).path.mkdir(parents=True)
            shutil.copy(model.path / "result.json", run.cell(entry.id).path)
        if night == NIGHTS - 1:
            run.save_exam("exam", QuestionSet("gsm8k", "gsm8k", 0, False, 0, 0, 1, (), (Question(0, "", "", "", {}),)))
            for entry in entries:
                run.cell(entry.id).copy_from(model)
        facts = {"vLLM": f"0.{30 + night // BUILD_NIGHTS}.0", "torch": "2.13.0", "driver": "580.65"}
        facts |= {"model revision": "0" * 40, "exam": "x" * 60, "timing load": "x" * 45, "runner": "v2"}
        save_figures(run, manifest, {name: replace(_figures(year, night), facts=facts) for name, year in years.items()})


def load_time(root: Path) -> tuple[object, ...]:
    command = [sys.executable, "-m", "harness", "history", str(root), "--out", str(root / "page"), "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    wall_s = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    summary = json.loads(done.stdout)
    return (
        f"{len(summary['runs'])} x {len(summary['series'])}",
        f"{wall_s:.1f} s",
        f"{usage.ru_utime + usage.ru_stime:.1f} s",
        f"{usage.ru_maxrss / 1024:.0f} MiB",
        f"{Path(summary['page']).stat().st_size / 1e6:.2f} MB",
        sum(step["state"] == "standing" for step in summary["steps"]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grids", type=int, default=10, help="healthy years of 50 cells, for each kind of noise")
    parser.add_argument("--trials", type=int, default=100, help="series for each step and length")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        store_year(Path(folder), rng)
        header = ("nights x cells", "wall time", "CPU time", "memory", "page", "standing steps, of 4 planted")
        print_table(header, [load_time(Path(folder))])
    print_table(("healthy noise", "false steps", "of them standing", "unconfirmed"), false_steps(rng, args.grids))
    print_table(("step", "5 + 2", "60 + 1", "60 + 2", "60 + 5", "300 + 65"), detected_steps(rng, args.trials))


if __name__ == "__main__":
    main()
