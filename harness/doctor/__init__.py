"""Finds out what this machine can run."""
