"""Runs the two checks of a cell: its tracer and its evaluation."""
