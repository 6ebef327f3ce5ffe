"""Bugs that need several workers, or a prefill and a decode server."""

from benchmarks.edits.edit import Edit

EDITS: tuple[Edit, ...] = ()
