"""From Hydra overrides and presets to checked cells."""
