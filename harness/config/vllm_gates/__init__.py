"""The config files of vLLM's own accuracy tests, as sweeps."""
