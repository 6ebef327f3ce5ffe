"""Finds what vLLM would cache, by building its model code without weights and without a GPU."""
