"""Runs cells side by side: on several devices of one machine, or through a Hydra launcher."""
