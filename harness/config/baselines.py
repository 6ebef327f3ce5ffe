"""The grid's cells in groups that share a baseline and a noise floor."""

import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, cast

from omegaconf import OmegaConf

from harness.config.compose import config_errors
from harness.config.grid import Grid, GridPoint
from harness.config.model_traits import has_mla
from harness.config.quoting import escaped
from harness.config.replaced import overruled
from harness.config.schema import CellConfig
from harness.config.validate import check_sweep, make_cell
from harness.core.cell import AUTO, FEATURES, NONE, Cell
from harness.util.errors import UsageError

STOCK = {
    "backend": AUTO,
    "block_size": AUTO,
    "block_policy": "stock",
    "padding": NONE,
    "layout": AUTO,
    "allocator": "stock",
    "fault": NONE,
    "kv_cache_dtype": AUTO,
    "dcp": 1,
    **dict.fromkeys(FEATURES, AUTO),
}
# Cells share a baseline if they agree in these.
SHARED_WITH_BASELINE = attrgetter("model", "dtype", "window", "window_layers", "dataset")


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
    if baseline.platform == "gpu" and has_mla(baseline.model):
        return {"backend": "FLASH_ATTN_MLA" if baseline.backend == "TRITON_MLA" else "TRITON_MLA"}
    if baseline.platform == "gpu":
        return {"backend": "FLASH_ATTN" if baseline.backend == "TRITON_ATTN" else "TRITON_ATTN"}
    if baseline.dtype != "float32" or baseline.kv_cache_dtype != AUTO:
        return {"dtype": "float32", "kv_cache_dtype": AUTO}
    return {"backend": "sdpa" if baseline.backend == "paged" else "paged", "layout": AUTO, "padding": NONE}


def _cell(grid: Grid, point: GridPoint, *overlays: dict[str, Any]) -> Cell:
    with config_errors():
        config = OmegaConf.to_object(OmegaConf.merge(point.config, *overlays))
    cell = make_cell(cast(CellConfig, config), grid.config.device_kind, grid.folders)
    prefill = escaped(cast(CellConfig, config).prefill)
    if not prefill or overlays:
        return cell
    prefill_cell = _cell(grid, point, prefill)
    return cell if prefill_cell == cell else replace(cell, prefill=prefill_cell)


def _empty_group(grid: Grid, point: GridPoint, dataset: str) -> BaselineGroup:
    """The baseline takes whatever STOCK leaves open (tp, devices, engine.*) from the group's first point."""
    config = grid.config
    point = deepcopy(point)
    point.config.flags = {}  # Merging an empty mapping would keep them.
    baseline = _cell(grid, point, STOCK, config.baseline)
    floor = _cell(grid, point, STOCK, config.baseline, config.floor or _floor_overlay(baseline))
    if baseline.faulty or floor.faulty:
        raise UsageError("a run with a fault never serves as a baseline or a noise floor")
    if baseline.dataset != dataset or floor.dataset != dataset:
        raise UsageError("the baseline and the noise floor must answer the same dataset as their cells")
    if floor == baseline:
        raise UsageError("floor.* must differ from the baseline: rerunning one kernel shows no noise")
    return BaselineGroup(Member(baseline, point.overrides), floor, ())


def families(grid: Grid) -> list[BaselineGroup]:
    """The checked cells, each once. Settings that will not reach an engine are named on stderr."""
    check_sweep(grid.config)
    groups: dict[object, BaselineGroup] = {}
    for point in grid.points:
        cell = _cell(grid, point)
        shared = SHARED_WITH_BASELINE(cell)
        group = groups.get(shared) or _empty_group(grid, point, cell.dataset)
        others = [member for member in group.members if member.cell != cell]
        is_new = len(others) == len(group.members)
        if is_new or point.canary:  # The canary takes the place of an equal cell.
            groups[shared] = replace(group, members=(*others, Member(cell, point.overrides, point.canary)))

    notes = list(grid.notes)
    for group in groups.values():
        for cell in (group.baseline.cell, group.floor, *(member.cell for member in group.members)):
            notes += overruled(cell)
    for note in dict.fromkeys(notes):
        print(f"kvharness: {note}", file=sys.stderr)
    return list(groups.values())
