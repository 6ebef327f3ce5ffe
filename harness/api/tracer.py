"""Writes a model's tracer to a folder, for a server that the user starts."""

import json
import os
from dataclasses import replace
from pathlib import Path

from harness.api.arguments import StrPath, as_path, checked
from harness.api.result import Result
from harness.core.settings import MAX_TRACER_LAYERS, TracerSettings
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, UsageError, choose
from harness.util.text import shell

DTYPES = ("auto", "bfloat16", "float16", "float32")
MIN_TOKENS = 64
# The printed command gives the server a pool that holds this much, and that `verify` can fill quickly.
POOL_CONTEXTS = 4
MIN_POOL_TOKENS = 16_384
POOL_REQUESTS = 128
LLAMA_SLOTS = 4


def _refuse_other_files(folder: Path) -> None:
    """Refuses a folder in which a real model's config.json and weights would be overwritten."""
    if folder.exists() and any(folder.iterdir()) and not (folder / "tracer.json").is_file():
        raise UsageError(f"--out {folder} holds other files; name a new or an empty folder")


@checked
def tracer(
    model: StrPath,
    out: StrPath,
    *,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    max_model_len: int | None = None,
    layers: int = TracerSettings.layers,
    all_heads: bool = False,
    gguf: bool = False,
) -> Result:
    """Writes the tracer of a hub name, a model's folder or a config.json to the folder `out`. It reads no weights.

    Without `all_heads`, it has no more query heads and state heads than a CPU computes quickly.
    With `gguf`, the folder also gets a file for llama.cpp.
    """
    dtype = choose("--dtype", dtype, DTYPES)
    if max_model_len is not None and max_model_len < MIN_TOKENS:
        raise UsageError(f"--max-model-len must be at least {MIN_TOKENS}")
    if not 0 < layers <= MAX_TRACER_LAYERS:
        raise UsageError(f"--layers must be from 1 to {MAX_TRACER_LAYERS}")
    model = os.fspath(model)
    folder = as_path(out)
    _refuse_other_files(folder)

    from harness.engine.model_layers import layers_of
    from harness.engine.tracer_model import cache_flags
    from harness.kinds.base import CannotMirror
    from harness.kinds.rounding import CACHE_DTYPES
    from harness.models.shapes import UnknownCache
    from harness.tracer.folder import write_folder
    from harness.tracer.mirror import FULL, ON_CPU, mirror
    from harness.tracer.model.oracle import tracer_of
    from harness.tracer.model.spec import GGUF_FILE

    kv_cache_dtype = choose("--kv-cache-dtype", kv_cache_dtype, list(CACHE_DTYPES))
    size = replace(FULL if all_heads else ON_CPU, layers=layers)
    try:
        spec = mirror(layers_of(model), model, size, dtype, kv_cache_dtype, max_model_len)
    except (CannotMirror, UnknownCache) as error:
        reason = f"no tracer mirrors this model: {error}"
        details = {"status": "unsupported", "reason": reason, "model": model}
        return Result(status="unsupported", reason=reason, exit_code=EXIT_NO_VERDICT, details=details, _rows=[])
    if gguf:
        from harness.tracer.gguf_file import write_gguf

        write_gguf(tracer_of(spec), folder)
    else:
        (folder / GGUF_FILE).unlink(missing_ok=True)  # It would hold an earlier tracer.
    write_folder(spec, folder)

    pool_tokens = max(POOL_CONTEXTS * spec.max_tokens, MIN_POOL_TOKENS)
    pool_bytes = sum(layer.cache_bytes(pool_tokens, POOL_REQUESTS) for layer in spec.layers)
    serve = ["vllm", "serve", str(folder), "--host", "127.0.0.1", "--kv-cache-memory-bytes", str(pool_bytes)]
    for flag, value in cache_flags(spec).items():
        serve += [flag, value]
    if gguf:
        serve = ["llama-server", "--model", str(folder / GGUF_FILE), "--host", "127.0.0.1", "--port", "8000"]
        serve += ["--parallel", str(LLAMA_SLOTS), "--ctx-size", str(LLAMA_SLOTS * spec.max_tokens)]
    described = json.loads(spec.to_json()) | {
        "status": "planned",
        "out": str(folder),
        "bound": tracer_of(spec).bound,
        "serve": shell(serve),
        "verify": shell(["kvharness", "verify", "--url", "http://127.0.0.1:8000", "--tracer", str(folder)]),
    }
    reason = f"wrote the tracer of {model} to {folder}"
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details=described, _rows=described["layers"])
