"""Keeps a stored run's failures before another sweep writes into its folder."""

from pathlib import Path

from harness.analysis.judging import judge_run
from harness.store.failures import keep_all_cells, keep_cells
from harness.store.run import NewerFormat, RunFolder
from harness.util.errors import UsageError


def _failed_cells(run: RunFolder) -> set[str]:
    failed = {cell.id for cell in judge_run(run).cells if cell.broken}
    for entry in run.manifest().entries:
        for folder in run.launches(entry):
            result = folder.summary()
            engine_failed = result.state == "error" and (result.seconds or result.crashes)
            if engine_failed or folder.replay.exists():
                failed.add(entry.id)
    return failed


def keep_failures(run: RunFolder) -> Path | None:
    """Copies each failure that is not yet kept, with its logs and replay, and returns the copy's folder."""
    try:
        return keep_cells(run, _failed_cells(run))
    except NewerFormat:
        raise
    except UsageError:
        return keep_all_cells(run)
