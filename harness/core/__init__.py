"""The records that the other folders pass to each other."""
