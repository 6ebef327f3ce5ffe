"""The heat map's layout: the axes that vary, divided between rows and columns."""

from dataclasses import dataclass
from itertools import groupby

import pandas as pd

from harness.core.cell import AUTO
from harness.report.axes import varying
from harness.report.entry import CellView

MAX_COLUMNS = 10
ROOMY_COLUMNS = 6
ROOMY_CELLS = 24

Key = tuple[str, ...]


@dataclass(frozen=True)
class HeatMap:
    row_axes: list[str]
    column_axes: list[str]
    rows: list[Key]
    columns: list[Key]
    slots: dict[tuple[Key, Key], list[CellView]]

    @property
    def dense(self) -> bool:
        return len(self.columns) > ROOMY_COLUMNS or len(self.slots) > ROOMY_CELLS

    def headings(self, level: int) -> list[tuple[str, int]]:
        """The values of one column axis, each with the number of columns that it spans."""
        spans = groupby(self.columns, key=lambda column: column[: level + 1])
        return [(prefix[-1], len(list(columns))) for prefix, columns in spans]


def grid_of(cells: list[CellView]) -> HeatMap:
    frame = pd.DataFrame([view.traits for view in cells]).fillna(AUTO)  # A flag that only other cells set.
    names = varying([view.traits for view in cells]) or ["backend"]

    def keys(axes: list[str]) -> list[Key]:
        if not axes:
            return [()]
        in_sweep_order = frame[axes].drop_duplicates().sort_values(axes, key=_first_seen)
        return list(in_sweep_order.itertuples(index=False, name=None))

    # The first axis goes down the rows, with as many more as it takes for the rest to fit across.
    split = 1 if len(names) > 1 else 0
    while len(keys(names[split:])) > MAX_COLUMNS:
        split += 1
    row_axes = names[:split]
    column_axes = names[split:]
    slots: dict[tuple[Key, Key], list[CellView]] = {}
    for view in cells:
        row = tuple(view.traits[name] for name in row_axes)
        column = tuple(view.traits[name] for name in column_axes)
        slots.setdefault((row, column), []).append(view)
    return HeatMap(row_axes, column_axes, keys(row_axes), keys(column_axes), slots)


def _first_seen(values: pd.Series) -> pd.Series:
    return pd.Series(pd.factorize(values)[0], index=values.index)
