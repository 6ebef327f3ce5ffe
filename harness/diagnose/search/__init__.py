"""Reduces a failure and names its likely kind, without knowing of any injected fault."""
