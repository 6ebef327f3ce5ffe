"""From a stored run to judged cells."""
