"""Parses the command line, calls the API, and prints."""
