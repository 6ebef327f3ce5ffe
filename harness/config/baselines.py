"""The grid as families: cells that share a model, dtype and dataset, with their baseline and noise reference."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from harness.config.grid import Grid, config_errors
from harness.config.replaced import overruled
from harness.config.schema import CellConfig
from harness.config.validate import check_sweep, make_cell
from harness.core.cell import AUTO, NONE, Cell
from harness.util.errors import UsageError

STOCK = {
    "backend": AUTO,
    "block_size": AUTO,
    "block_policy": "stock",
    "padding": NONE,
    "layout": AUTO,
    "allocator": "stock",
    "fault": NONE,
}


@dataclass(frozen=True)
class Member:
    cell: Cell
    overrides: tuple[str, ...]
    canary: bool = False


@dataclass(frozen=True)
class BaselineGroup:
    baseline: Member
    floor: Cell
    members: tuple[Member, ...]


def _floor_overlay(baseline: Cell) -> dict[str, Any]:
    """A healthy computation that rounds differently. On a CPU, half precision is held against float32, so that
    the floor owes nothing to a kernel under test."""
    if baseline.platform == "gpu":
        return {"backend": "FLASH_ATTN" if baseline.backend == "TRITON_ATTN" else "TRITON_ATTN"}
    if baseline.dtype != "float32" or baseline.kv_cache_dtype != AUTO:
        return {"dtype": "float32", "kv_cache_dtype": AUTO}
    return {"backend": "sdpa" if baseline.backend == "paged" else "paged", "layout": AUTO, "padding": NONE}


def setting_notes(grid: Grid, planned: Sequence[BaselineGroup]) -> list[str]:
    """The settings that were given and will not reach an engine."""
    notes = list(grid.notes)
    for family in planned:
        for cell in (family.baseline.cell, family.floor, *(member.cell for member in family.members)):
            notes += overruled(cell)
    return list(dict.fromkeys(notes))


def families(grid: Grid) -> list[BaselineGroup]:
    """A baseline takes whatever else it needs (engine, tp, arguments) from the first cell of its family.

    Prints `setting_notes` to stderr, so that every command that builds a grid shows them.
    """
    config = grid.config
    check_sweep(config)

    def cell_of(point: DictConfig, *overlays: dict[str, Any]) -> Cell:
        with config_errors():
            merged = cast(CellConfig, OmegaConf.to_object(OmegaConf.merge(point, *overlays)))
        return make_cell(merged, config.device_kind, grid.folders)

    found: dict[Sequence[object], BaselineGroup] = {}
    for point in grid.points:
        cell = cell_of(point.config)
        key = (cell.model, cell.dtype, cell.kv_cache_dtype, cell.window, cell.window_layers, cell.dataset)
        if key not in found:
            baseline = cell_of(point.config, STOCK, config.baseline)
            floor = cell_of(point.config, STOCK, config.baseline, config.floor or _floor_overlay(baseline))
            if baseline.faulty or floor.faulty:
                raise UsageError("a run with a fault never serves as a baseline or a noise floor")
            if baseline.dataset != cell.dataset or floor.dataset != cell.dataset:
                raise UsageError("the baseline and the noise floor must answer the same dataset as their cells")
            if floor == baseline:
                raise UsageError("floor.* must differ from the baseline: rerunning one kernel shows no noise")
            found[key] = BaselineGroup(Member(baseline, point.overrides), floor, ())
        others = tuple(member for member in found[key].members if member.cell != cell)
        if point.canary or others == found[key].members:
            found[key] = replace(found[key], members=(*others, Member(cell, point.overrides, point.canary)))
    planned = list(found.values())
    for note in setting_notes(grid, planned):
        print(f"kvharness: {note}", file=sys.stderr)
    return planned
