"""Starts, inspects and stops a cell's vLLM servers."""
