"""What vLLM would cache for a model: its own model code, built without weights and without a GPU."""
