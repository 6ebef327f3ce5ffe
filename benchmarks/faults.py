"""Every fault against the default detectors; in float32 also its diagnosis and the replay of its bundle."""

import argparse
import subprocess
import sys
from functools import partial

from benchmarks.common import print_table, sweep
from harness.engine.launchers import Launchers
from harness.evidence import FLEXIBLE
from harness.faults import FAULTS
from harness.outcome import JudgedCell
from harness.sweep.overrides import expand
from harness.sweep.reproduction import trigger_overrides
from harness.triage.case import case_of_cell
from harness.triage.main import diagnose

THRESHOLD = 0.08
BUDGET_S = 300


def _threshold(baseline: JudgedCell, cell: JudgedCell) -> str:
    """Questions left after an early stop count as wrong, which is the threshold's best case."""
    before, after = (sum(s.correct.get(FLEXIBLE, 0) for s in c.result.evidence.samples) for c in (baseline, cell))
    n = len(baseline.result.evidence.samples)
    return f"{'caught' if (before - after) / n > THRESHOLD else 'missed'} (baseline {before}/{n})"


def _detection(cell: JudgedCell) -> list[object]:
    if cell.verdict.status != "regression":
        return [f"**MISS** ({cell.verdict.status})", "", "", ""]
    found = cell.verdict.comparisons[0].divergence
    if not (found and found.outlier):
        return ["caught", ", ".join(cell.verdict.detectors), found and found.tokens, ""]
    detector = f"{', '.join(cell.verdict.detectors)} ({found.outlier.request})"
    return ["caught", detector, found.outlier.tokens_seen, f"{found.outlier.nats:.2g} / {found.peak_bound_nats:.2g}"]


def _diagnosis(cell: JudgedCell, launchers: Launchers) -> list[object]:
    out = cell.directory / "bundle"
    found = diagnose(lambda _: case_of_cell(cell.directory), out, launchers, BUDGET_S, partial(print, file=sys.stderr))
    if found["status"] != "regression":
        return [f"**MISS** ({found['reason']})", "", "", "", ""]
    first = found["suspects"][0]["kind"] if found["suspects"] else "none fits"
    replay = subprocess.run([sys.executable, out / "replay.py"], stdout=sys.stderr).returncode
    return [
        first if first == cell.cell.fault else f"**MISS** ({first})",
        ", ".join(found["needs"]) or "nothing",
        found["requests"],
        found["seconds"],
        "yes" if replay == 1 else f"**MISS** (exit {replay})",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--no-diagnosis", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    platform = expand(args.overrides).config.device_kind
    detections, diagnoses = [], []
    with Launchers() as launchers:
        for dtype in args.dtypes:
            for fault in args.faults:
                own = ["name=bench-faults", "limit=8", "timing=none", f"dtype={dtype}", f"fault={fault}"]
                baseline, cell = sweep([*own, *trigger_overrides(fault, platform), *args.overrides], launchers).cells
                detections.append([f"`{fault}`", dtype, _threshold(baseline, cell), *_detection(cell)])
                print(*detections[-1], sep=" | ", file=sys.stderr)
                if dtype == "float32" and cell.verdict.status == "regression" and not args.no_diagnosis:
                    diagnoses.append([f"`{fault}`", *_diagnosis(cell, launchers)])
                    print(*diagnoses[-1], sep=" | ", file=sys.stderr)
    print_table(["fault", "dtype", "8-point threshold", "kvharness", "detector", "tokens", "nats / bound"], detections)
    print_table(["fault", "ranked first", "needs", "requests", "seconds", "bundle replays"], diagnoses)
    return int(any("MISS" in str(field) for row in detections + diagnoses for field in row))


if __name__ == "__main__":
    sys.exit(main())
