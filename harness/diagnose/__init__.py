"""Starts the engines of a diagnosis, and writes its bundle."""
