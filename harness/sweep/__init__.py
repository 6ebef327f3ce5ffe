"""Plans a grid's launches, reuses what is stored, and runs the rest."""
