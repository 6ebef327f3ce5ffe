"""Accuracy-regression benchmarking for vLLM's paged KV cache. Python callers import `kvharness`."""
