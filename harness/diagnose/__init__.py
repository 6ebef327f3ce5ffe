"""Reduce a failure and name its likely kind."""
