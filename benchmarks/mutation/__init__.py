"""Measures the tracer against small mutants of vLLM's own KV code."""
