"""Addressing mistakes, patched into an engine whose healthy code knows nothing of them."""
