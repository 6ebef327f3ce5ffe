"""From Hydra overrides to stored, judged cells."""
