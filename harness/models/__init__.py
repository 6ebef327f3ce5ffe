"""A model's cache, from its config.json; tiny hybrid models."""
