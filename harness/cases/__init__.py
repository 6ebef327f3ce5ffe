"""A failure as a case that can be reduced and replayed."""
