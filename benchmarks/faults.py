"""Every fault against the default detectors; in float32 also its diagnosis and the replay of its bundle."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from benchmarks.common import print_table, sweep
from harness.analysis.judged_run import JudgedCell
from harness.config.grid import expand
from harness.config.reproduction import trigger_overrides
from harness.core.evidence import FLEXIBLE
from harness.core.faults import FAULTS
from harness.diagnose.leads import leads_of_cell
from harness.diagnose.main import follow_leads
from harness.engine.launchers import Launchers

SWEEP = ("name=bench-faults", "limit=8", "timing=none", "canary=none")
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--no-diagnosis", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    platform = expand(args.overrides).config.device_kind
    detections = []
    replays = []
    # On a CPU a replay is mostly Python's imports, which can overlap the next fault. A GPU holds one engine.
    with Launchers() as launchers, ThreadPoolExecutor(1) as background:
        for dtype in args.dtypes:
            for fault in args.faults:
                own = [*SWEEP, f"dtype={dtype}", f"fault={fault}", *trigger_overrides(fault, platform)]
                baseline, cell = sweep([*own, *args.overrides], launchers).cells
                detections.append([f"`{fault}`", dtype, _threshold(baseline, cell), *_detection(cell)])
                print(*detections[-1], sep=" | ", file=sys.stderr)
                if dtype == "float32" and cell.verdict.status == "regression" and not args.no_diagnosis:
                    replays.append(background.submit(_with_replay, [f"`{fault}`", *_diagnosis(cell, launchers)], cell))
                    if platform == "gpu":
                        wait(replays)
    diagnoses = [replay.result() for replay in replays]
    print_table(["fault", "dtype", "8-point threshold", "kvharness", "detector", "tokens", "nats / bound"], detections)
    print_table(["fault", "ranked first", "needs", "requests", "seconds", "bundle replays"], diagnoses)
    return int(any("MISS" in str(field) for row in detections + diagnoses for field in row))


if __name__ == "__main__":
    sys.exit(main())
