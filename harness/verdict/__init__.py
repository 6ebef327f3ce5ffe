"""Computes statistics and statuses, as pure functions over stored evidence."""
