"""Patches addressing mistakes into an engine whose healthy code knows nothing of them."""
