"""Runs a sweep every night, and judges it against earlier nights."""
