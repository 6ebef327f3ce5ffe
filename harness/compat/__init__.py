"""Keeps the module paths and names of earlier releases importable. Nothing else in the package uses it."""
