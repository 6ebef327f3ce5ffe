"""Every fault against a real model and the probes; in float32 also its diagnosis and the replay of its bundle."""

import argparse
import subprocess
import sys
from functools import partial
from itertools import product

from benchmarks.common import print_table, sweep
from benchmarks.lanes import MAX_LANES, in_lanes, lanes_for
from harness.analysis.judged_run import JudgedCell
from harness.config.grid import expand
from harness.config.reproduction import trigger_overrides
from harness.core.evidence import FLEXIBLE
from harness.core.faults import FAULTS
from harness.diagnose.leads import leads_of_cell
from harness.diagnose.main import follow_leads
from harness.engine.launchers import Launchers

SWEEP = ("limit=8", "timing=none", "canary=none", "tracer.enabled=false")
THRESHOLD = 0.08
BUDGET_S = 300


def _right_answers(cell: JudgedCell) -> int:
    return sum(sample.correct.get(FLEXIBLE, 0) for sample in cell.result.evidence.samples)


def _threshold(baseline: JudgedCell, cell: JudgedCell) -> str:
    """Questions left after an early stop count as wrong, which is the threshold's best case."""
    questions = len(baseline.result.evidence.samples)
    drop = (_right_answers(baseline) - _right_answers(cell)) / questions
    return f"{'caught' if drop > THRESHOLD else 'missed'} (baseline {_right_answers(baseline)}/{questions})"


def _detection(cell: JudgedCell) -> list[object]:
    if cell.verdict.status != "regression":
        return [f"**MISS** ({cell.verdict.status})", "", "", ""]
    detectors = ", ".join(cell.verdict.detectors)
    divergence = cell.verdict.comparisons[0].divergence
    if not (divergence and divergence.outlier):
        return ["caught", detectors, divergence and divergence.tokens, ""]
    outlier = divergence.outlier
    nats = f"{outlier.nats:.2g} / {divergence.peak_bound_nats:.2g}"
    return ["caught", f"{detectors} ({outlier.request})", outlier.tokens_seen, nats]


def _diagnosis(cell: JudgedCell, launchers: Launchers) -> list[object]:
    say = partial(print, file=sys.stderr)
    summary = follow_leads(leads_of_cell(cell.directory), cell.directory / "bundle", launchers, BUDGET_S, say)
    if summary["status"] != "regression":
        return [f"**MISS** ({summary['reason']})", "", "", ""]
    first = summary["suspects"][0]["kind"] if summary["suspects"] else "none fits"
    if first != cell.cell.fault:
        first = f"**MISS** ({first})"
    return [first, ", ".join(summary["needs"]) or "nothing", summary["requests"], summary["seconds"]]


def _with_replay(row: list[object], cell: JudgedCell) -> list[object]:
    code = subprocess.run([sys.executable, cell.directory / "bundle" / "replay.py"], stdout=sys.stderr).returncode
    row = [*row, "yes" if code == 1 else f"**MISS** (exit {code})"]
    print(*row, sep=" | ", file=sys.stderr)
    return row


def _measure(
    args: argparse.Namespace, platform: str, job: tuple[str, str], launchers: Launchers
) -> tuple[list[object], list[object] | None]:
    """The fault's row in the table of detections, and in that of diagnoses."""
    fault, dtype = job
    lines = [*SWEEP, f"name=bench-faults-{fault}-{dtype}", f"dtype={dtype}", f"fault={fault}"]
    baseline, cell = sweep([*lines, *trigger_overrides(fault, platform), *args.overrides], launchers).cells
    detection = [f"`{fault}`", dtype, _threshold(baseline, cell), *_detection(cell)]
    print(*detection, sep=" | ", file=sys.stderr)
    if dtype != "float32" or cell.verdict.status != "regression" or args.no_diagnosis:
        return detection, None
    return detection, _with_replay([f"`{fault}`", *_diagnosis(cell, launchers)], cell)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--no-diagnosis", action="store_true")
    parser.add_argument("--lanes", type=int, default=MAX_LANES, help="the most engines at once; a GPU has one")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    platform = expand(args.overrides).config.device_kind
    jobs = list(product(args.faults, args.dtypes))
    rows = in_lanes(partial(_measure, args, platform), jobs, lanes_for(args.overrides, args.lanes))
    detections = [detection for detection, _ in rows]
    diagnoses = [diagnosis for _, diagnosis in rows if diagnosis]
    print_table(["fault", "dtype", "8-point threshold", "kvharness", "detector", "tokens", "nats / bound"], detections)
    print_table(["fault", "ranked first", "needs", "requests", "seconds", "bundle replays"], diagnoses)
    return int(any("MISS" in str(field) for row in detections + diagnoses for field in row))


if __name__ == "__main__":
    sys.exit(main())
