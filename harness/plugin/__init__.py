"""Holds the code that runs inside vLLM's processes."""
