"""The tracer's targets, on the real engine. Exits with 1 if one is missed or a cell could not run."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.lanes import MAX_LANES
from benchmarks.tracer import faults, healthy, location, smallest, speed
from benchmarks.tracer.cells import Cells
from harness.util.errors import UsageError

PARTS = ("faults", "healthy", "smallest", "location", "speed")
FOLDER = Path("runs", "bench-tracer")


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench-tracer", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="PART | KEY=VALUE", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--sample", type=int, help="this many faults a group, runs, positions, trials or timings")
    parser.add_argument("--context", type=int, action="append", choices=smallest.CONTEXTS, help="of `smallest`")
    parser.add_argument("--lanes", type=int, default=MAX_LANES, help="the most engines at once; `speed` has one")
    parser.add_argument("--fresh", action="store_true", help=f"forget the parts' outcomes that are kept in {FOLDER}")
    args = parser.parse_intermixed_args(words)
    args.overrides = [word for word in args.words if "=" in word]
    args.parts = [word for word in args.words if "=" not in word] or PARTS
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}; valid: {', '.join(PARTS)}")
    if (args.sample is not None and args.sample < 1) or args.lanes < 1:
        parser.error("--sample and --lanes must be 1 or more")
    return args


def _run(part: str, args: argparse.Namespace) -> bool:
    """Prints the part's table, and says whether it met its targets."""
    if args.fresh:
        shutil.rmtree(FOLDER / part, ignore_errors=True)
    cells = Cells(FOLDER / part, args.overrides, args.lanes)
    if part == "speed":
        table = speed.measure(args.sample, args.overrides)
    elif part == "smallest":
        table = smallest.measure(cells, args.sample, args.context or smallest.CONTEXTS)
    else:
        table = {"faults": faults, "healthy": healthy, "location": location}[part].measure(cells, args.sample)
    if args.sample:
        table.notes.append("This is a sample, not the whole part.")
    if args.overrides:
        table.notes.append(f"With `{' '.join(args.overrides)}`.")
    table.print()
    return not table.misses


def main(words: Sequence[str] | None = None) -> int:
    args = _arguments(words)
    try:
        met = [_run(part, args) for part in args.parts]
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
