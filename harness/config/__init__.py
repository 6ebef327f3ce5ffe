"""Turns overrides and presets into checked cells. Start at `grid.expand`.

A new key of a cell is a field of `schema.CellConfig`, and one of the same name in `core.cell.Cell`.
Its named values go into `keys.CHOICES`, and what it needs in order to have an effect into
`effects.why_unused`. If the baseline must not inherit it, add it to `baselines.STOCK`.
"""
