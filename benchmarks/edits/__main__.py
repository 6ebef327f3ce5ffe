"""Runs `kvharness verify` on each edit, and exits with 1 if one is not caught."""

import argparse
import csv
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.edits.catalogue import EDITS
from benchmarks.edits.edit import Edit, write_edited_vllm


def verify(edit: Edit, out: Path, overrides: Sequence[str] = ()) -> dict[str, str]:
    """Returns the row of `cells.csv` for the edit's cell."""
    with tempfile.TemporaryDirectory() as folder:
        write_edited_vllm(edit, Path(folder))
        command = [sys.executable, "-m", "harness", "verify", *shlex.split(edit.overrides), *overrides]
        command += [f"name={edit.name}", f"runs_dir={out / 'runs'}", f"reports_dir={out / 'reports'}"]
        command.append(f"engine.env.PYTHONPATH={folder}")
        if subprocess.run(command, stdout=sys.stderr).returncode == 2:
            sys.exit(2)
    with (out / "reports" / edit.name / "cells.csv").open(encoding="utf-8-sig", newline="") as table:
        (row,) = csv.DictReader(table)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.edits", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="NAME | KEY=VALUE", help=f"of {', '.join(EDITS)}")
    parser.add_argument("--out", type=Path, default=Path("runs", "edits"), help="where runs and reports go")
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    names = [word for word in args.words if "=" not in word] or list(EDITS)
    if unknown := set(names) - set(EDITS):
        parser.error(f"no edit is named {', '.join(sorted(unknown))}")

    missed = 0
    for name in names:
        started = time.monotonic()
        row = verify(EDITS[name], args.out, overrides)
        print(f"{name}: {row['status']} after {time.monotonic() - started:.0f} s: {row['reason']}", flush=True)
        missed += row["status"] != "regression"
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
