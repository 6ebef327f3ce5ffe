"""Makes the baseline and the noise floor that a group of cells is held against."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from harness.config.cells import PREFILL, Values, has_mla, make_cell, under
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO, FEATURES, FLAG_PREFIX, NONE, Cell
from harness.store.records import Entry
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
class BaselineGroup:
    """Holds the evaluated cells that share a baseline and a noise floor."""

    baseline: Entry
    floor: Cell
    entries: tuple[Entry, ...]

    @property
    def cells(self) -> list[Cell]:
        return [self.baseline.cell, self.floor, *(entry.cell for entry in self.entries)]


def _default_floor(baseline: Cell) -> Values:
    """Chooses a healthy computation that rounds differently.

    On a CPU, half precision is held against float32, so that the floor owes nothing to a kernel under test.
    """
    if baseline.platform == "gpu" and has_mla(baseline.model):
        return {"backend": "FLASH_ATTN_MLA" if baseline.backend == "TRITON_MLA" else "TRITON_MLA"}
    if baseline.platform == "gpu":
        return {"backend": "FLASH_ATTN" if baseline.backend == "TRITON_ATTN" else "TRITON_ATTN"}
    if baseline.dtype != "float32" or baseline.kv_cache_dtype != AUTO:
        return {"dtype": "float32", "kv_cache_dtype": AUTO}
    return {"backend": "sdpa" if baseline.backend == "paged" else "paged", "layout": AUTO, "padding": NONE}


def baseline_and_floor(first: Values, dataset: str, config: SweepConfig, config_dir: Path | None) -> tuple[Cell, Cell]:
    """Takes whatever STOCK leaves open (tp, pp, devices, engine.*) from the values of the group's first cell."""
    shared = {key: value for key, value in first.items() if not key.startswith((FLAG_PREFIX, PREFILL))}
    values = shared | STOCK | under(first, "baseline.")
    baseline = make_cell(values, config, config_dir)
    floor = make_cell({**values, **(under(first, "floor.") or _default_floor(baseline))}, config, config_dir)
    if baseline.faulty or floor.faulty:
        raise UsageError("a run with a fault never serves as a baseline or a noise floor")
    if baseline.dataset != dataset or floor.dataset != dataset:
        raise UsageError("the baseline and the noise floor must answer the same dataset as their cells")
    if floor == baseline:
        raise UsageError("floor.* must differ from the baseline: rerunning one kernel shows no noise")
    return baseline, floor
