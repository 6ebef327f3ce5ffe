"""Turns a failure into a case that can be reduced and replayed."""
