"""Bugs that only one kind of cache shows."""

from benchmarks.edits.edit import Edit

EDITS: tuple[Edit, ...] = ()
