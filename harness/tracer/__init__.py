"""The tracer: a small made-up model whose right answer is known exactly, and the check of a server that serves it."""
