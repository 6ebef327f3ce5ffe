"""Reads a command line as people paste it into a bug report. Nothing in it is ever run."""
