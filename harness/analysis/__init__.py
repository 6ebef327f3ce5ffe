"""Turns a stored run into judged cells."""
