"""What Triton's interpreter needs in order to compute as a GPU does, and fast enough for a tracer. Imports no vLLM."""
