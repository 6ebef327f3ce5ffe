"""Runs one benchmark, and stores the figures of a whole run for docs/results.md. Exits with 1 on a miss."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks import results
from benchmarks.lanes import MAX_LANES
from benchmarks.table import Options
from harness.util.errors import UsageError


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("benchmark", choices=results.BENCHMARKS)
    parser.add_argument("words", nargs="*", metavar="CASE | KEY=VALUE", help="cases to pick, and overrides")
    parser.add_argument("--sample", type=int, choices=range(1, 1000), metavar="N", help="run only this many trials")
    parser.add_argument("--lanes", type=int, default=MAX_LANES, help="the most engines at once")
    parser.add_argument("--out", type=Path, default=Path("runs", "bench"), help="where runs and reports go")
    args = parser.parse_intermixed_args(words)
    options = Options(
        folder=args.out.absolute() / args.benchmark,
        overrides=[word for word in args.words if "=" in word],
        names=[word for word in args.words if "=" not in word],
        sample=args.sample,
        lanes=args.lanes,
    )
    try:
        table = import_module(results.BENCHMARKS[args.benchmark]).measure(options)
    except UsageError as error:
        parser.error(str(error))
    table.print()
    if options.is_whole:
        results.store(args.benchmark, table)
    return int(bool(table.misses))


if __name__ == "__main__":
    sys.exit(main())
