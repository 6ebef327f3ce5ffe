"""Tests the change in a git checkout: finds the changed lines, and runs the cells that reach them."""
