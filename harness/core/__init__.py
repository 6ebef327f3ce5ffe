"""Holds the records that the other folders pass to each other."""
