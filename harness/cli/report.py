"""Rebuild the report of a stored run."""

import argparse
from pathlib import Path

from rich.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, help="the report's folder (default: where the sweep put it)")


def run(args: argparse.Namespace) -> int:
    from harness.store.run import RunFolder

    folder = RunFolder(args.run_dir)
    manifest = folder.manifest()

    from harness.report.terminal import print_summary
    from harness.report.write import write_report
    from harness.sweep.judging import judge_run

    judged = judge_run(folder)
    out = args.out or Path(manifest.reports_dir, args.run_dir.resolve().name)
    write_report(judged, out)
    print_summary(judged, Console())
    print(f"Report: {out / 'index.html'}")
    return judged.exit_code
