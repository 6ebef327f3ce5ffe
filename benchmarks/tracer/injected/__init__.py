"""Faults that reach the engine as a user's would: inside a backend, named by its class path."""
