"""A platform that lets the official vLLM wheel serve on a CPU."""
