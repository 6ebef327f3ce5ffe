"""Accuracy-regression benchmarking for vLLM's paged KV cache."""
