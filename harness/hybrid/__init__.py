"""Hybrid attention + SSM models: their shapes, tiny stand-ins, and the comparison of block policies."""
