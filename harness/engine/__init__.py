"""Start, inspect and stop a vLLM server."""
