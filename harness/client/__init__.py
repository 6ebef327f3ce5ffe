"""The HTTP client through which the harness reaches every server."""
