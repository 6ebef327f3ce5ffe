"""Measures accuracy, probes and timings, over HTTP only."""
