"""Files, errors, secrets and text: nothing that is particular to a KV cache."""
