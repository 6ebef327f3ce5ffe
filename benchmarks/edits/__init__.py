"""Bugs that are put into a copy of vLLM's own source, for `kvharness verify` to find."""
