"""Checks the folders, runs, datasets and models that a grid names, before anything slow is imported."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.analysis.twins import same_axes
from harness.config.baselines import BaselineGroup
from harness.config.engine_args import flags_of
from harness.config.grid import Grid
from harness.config.known_failures import read_known_failures
from harness.config.vllm_gates import gate_of
from harness.core.cell import Cell
from harness.core.serve_command import flag_value, settings_of
from harness.engine.command import serve_command
from harness.evals.tasks import check_dataset, check_protocol
from harness.util.errors import UsageError


def check_answer_length(group: BaselineGroup, max_tokens: int | None, source: str = "") -> None:
    """Refuses an answer that fills the context. `source` says where the number comes from, if not from the user."""
    for cell in group.cells:
        limit = flag_value(settings_of(serve_command(cell)), "--max-model-len") or ""
        if max_tokens and limit.isdecimal() and max_tokens >= int(limit):
            raise UsageError(
                f"accuracy.max_tokens={max_tokens}{source} leaves no room for a prompt within "
                f"engine.max_model_len={limit}. Lower the first, or raise the second"
            )


def _by_dataset_name(cell: Cell) -> Cell:
    return replace(cell, dataset=Path(cell.dataset).name.lower())


def _check_earlier_run(key: str, grid: Grid) -> None:
    """Refuses a run under `against` or `anchor` that holds the twin of no cell."""
    from harness.store.run import RunFolder

    folder = Path(getattr(grid.config, key)).expanduser()
    if folder.resolve() == Path(grid.config.runs_dir, grid.config.name).expanduser().resolve():
        raise UsageError(f"{key}={folder} is this run's own folder; give the new run another name=")
    stored = [_by_dataset_name(entry.cell) for entry in RunFolder(folder).manifest().entries]
    for entry in (*grid.entries, *(group.baseline for group in grid.groups)):
        cell = _by_dataset_name(entry.cell)
        if any(same_axes(cell, other) for other in stored):
            return
    raise UsageError(f"{key}={folder} has no healthy cell with the axes of any cell of this grid")


def _check_workers(cell: Cell) -> None:
    """Refuses a tp, pp or dcp that the model's heads or layers do not allow."""
    from harness.engine.model_layers import check_workers
    from harness.kinds.base import CannotSplit, Workers
    from harness.models.shapes import UnknownCache

    if "--hf-overrides" in dict(flags_of(cell.args)):  # They may change the heads.
        return
    try:
        with suppress(UnknownCache, UsageError):  # The engine itself then says what is wrong.
            check_workers(cell.model, Workers(cell.tp, cell.pp, cell.dcp), cell.python)
    except CannotSplit as error:
        raise UsageError(f"{cell.model}: {error}") from error


def check_named_inputs(grid: Grid) -> None:
    config = grid.config
    for key in ("runs_dir", "reports_dir"):
        folder = Path(getattr(config, key), config.name).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir():
            raise UsageError(f"{key}={getattr(config, key)}: {nearest} is a file")
    gate_of(config)
    read_known_failures(config.known_failures, grid.cells, grid.config_dir)
    for key in ("against", "anchor"):
        if getattr(config, key):
            _check_earlier_run(key, grid)
    gsm8k_dir = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    for dataset in dict.fromkeys(group.baseline.cell.dataset for group in grid.groups):
        check_dataset(dataset, gsm8k_dir, config.accuracy.shots)
        check_protocol(dataset, config.accuracy)
    for group in grid.groups:
        check_answer_length(group, config.accuracy.max_tokens)
    prefill_servers = [cell.prefill for cell in grid.cells if cell.prefill]
    for server in grid.cells + prefill_servers:
        if server.workers > 1 or server.dcp > 1:
            _check_workers(server)
