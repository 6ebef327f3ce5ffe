"""Sends the harness's requests to every server."""
