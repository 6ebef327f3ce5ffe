"""The format of runs/."""
