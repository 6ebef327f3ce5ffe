"""Plans a grid, and runs its cells."""
