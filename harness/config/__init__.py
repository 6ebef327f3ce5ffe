"""From overrides and presets to checked cells.

`grid.expand` has Hydra compose one SweepConfig (compose.py), and gives a CellConfig for each point of its axes.
`baselines.families` turns those into Cells (validate.py), and groups them by baseline.

A new key of a cell is a field of `schema.CellConfig`, and one of the same name in `core.cell.Cell`. Named values go
into `keys.CHOICES`. If the baseline must not inherit it, add it to `baselines.STOCK`; if each value needs a baseline of
its own, to `baselines.SHARED_WITH_BASELINE`.
"""
