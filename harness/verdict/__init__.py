"""Statistics: pure functions over stored evidence."""
