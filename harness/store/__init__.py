"""Reads and writes runs/, and reads lm-eval's output."""
