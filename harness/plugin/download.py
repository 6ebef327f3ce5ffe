"""Fetches the weights that vLLM would, with progress on standard error. Arguments: model, revision, cache folder."""

import logging
import sys
from contextlib import suppress

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

LISTING_TIMEOUT_S = 10


def weight_files(listed: list[str]) -> list[str]:
    """Picks one copy of the weights, as vLLM does: Mistral's own files first, then safetensors."""
    top_level = [name for name in listed if "/" not in name]
    for prefix, suffix in (("consolidated", ".safetensors"), ("", ".safetensors"), ("pytorch_model", ".bin")):
        if names := [name for name in top_level if name.startswith(prefix) and name.endswith(suffix)]:
            return names
    return []


def fetch(model: str, revision: str | None, folder: str | None) -> None:
    listed = model_info(model, revision=revision, timeout=LISTING_TIMEOUT_S).siblings or []
    missing = []
    for name in weight_files([file.rfilename for file in listed]):
        if not isinstance(try_to_load_from_cache(model, name, cache_dir=folder, revision=revision), str):
            missing.append(name)
    for number, name in enumerate(missing, 1):
        print(f"Downloading {model}: {name} ({number} of {len(missing)})", file=sys.stderr, flush=True)
        hf_hub_download(model, name, revision=revision, cache_dir=folder)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with suppress(Exception, KeyboardInterrupt):  # Offline, the engine uses its cache. Otherwise it names the cause.
        fetch(sys.argv[1], sys.argv[2] or None, sys.argv[3] or None)
