"""The kinds of cache that a tracer can mirror."""
