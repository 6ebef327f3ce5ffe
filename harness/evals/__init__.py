"""Accuracy, probes and timings, over HTTP only."""
