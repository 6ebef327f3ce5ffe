"""The benchmark behind `make bench-tracer`."""
