"""Long measurements, each behind its own make target."""
