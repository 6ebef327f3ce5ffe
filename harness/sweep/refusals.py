"""Cells that the engine's backends declare unsupported, so that no GPU is spent on finding that out."""

from collections.abc import Sequence

from harness.config.parallelism import stays_local
from harness.config.schema import SweepConfig
from harness.core.cell import Cell
from harness.engine.build import gpus
from harness.engine.interpreted import too_slow_for_questions
from harness.engine.preflight import declared_refusals
from harness.sweep.progress import Say, quiet


def refusals_for(config: SweepConfig, cells: Sequence[Cell], say: Say = quiet) -> list[str | None]:
    """Asks only where every cell's GPU is known. On a CPU, a refused start costs less than the question."""
    gpu_is_known = config.compute_capability or (stays_local(config) and len(set(gpus())) == 1)
    if config.device_kind == "gpu" and gpu_is_known:
        say("Asking the engine's backends which cells they support")
        return declared_refusals(cells, config.compute_capability)
    return [too_slow_for_questions(cell) for cell in cells]
