"""The same cells in the installed vLLM and in another, all judged against the baseline of the installed one."""

import argparse
import sys
from pathlib import Path

from benchmarks.common import print_table, sweep
from harness.analysis.judged_run import JudgedCell
from harness.api.overrides import override_lines
from harness.engine.build import find_build
from harness.engine.launchers import Launchers
from harness.nightly.trial import VERSION, install, requirement_of
from harness.util.errors import UsageError

ROOT = Path(__file__).parents[1]
NEWEST = "0.35.0"
GRID = ("platform=cpu", "name=versions", "backend=paged", "block_size=16", "padding=none,align")
WORKLOAD = ("limit=8", "timing=none")


def installed_python(version: str) -> str:
    """The Python of an environment that holds this vLLM and nothing of ours. It is made once."""
    if not (match := VERSION.fullmatch(version)):
        raise UsageError(f"--vllm {version}: expected a version such as {NEWEST}")
    folder = ROOT / f".venv-vllm-{match[1]}"
    print(f"vLLM {match[1]} is kept in {folder} (about 8 GB).", file=sys.stderr)
    return str(install(requirement_of(version), folder, owner="bench-versions"))


def _row(judged: JudgedCell) -> list[object]:
    cell = judged.cell
    verdict = judged.verdict
    row = [find_build(cell.python).version, cell.backend, cell.block_size, cell.padding, verdict.status]
    divergence = verdict.comparisons[0].divergence if verdict.comparisons else None
    if divergence is None:
        return [*row, verdict.reason, "", "", ""]
    flips = max((score.lost + score.gained for score in verdict.comparisons[0].scores), default=0)
    peak = f"{divergence.peak_nats:.1e} / {divergence.peak_bound_nats:.1e}"
    return [*row, flips, divergence.tokens, f"{divergence.mean_nats:.1e}", peak]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--vllm", default=NEWEST, help="the version to install (default: %(default)s)")
    other.add_argument("--python", help="a Python that already has the other vLLM")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    try:
        pythons = (sys.executable, args.python or installed_python(args.vllm))
        axis = override_lines({"engine.python": pythons})
        with Launchers() as launchers:
            run = sweep([*GRID, *WORKLOAD, *axis, *args.overrides], launchers)
    except UsageError as error:
        parser.error(str(error))
    cells = [cell for cell in run.cells if not cell.is_baseline]
    header = ["vLLM", "backend", "block", "padding", "status", "flips", "tokens", "mean nats", "peak / bound"]
    print_table(header, map(_row, cells))
    # A comparison in which one side never ran has shown nothing.
    compared = {cell.cell.python for cell in cells if cell.verdict.status == "pass"}
    return run.exit_code or (0 if len(compared) == len(pythons) else 3)


if __name__ == "__main__":
    sys.exit(main())
