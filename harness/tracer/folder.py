"""Writes a tracer's model folder, and reads it back."""

import hashlib
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from harness.kinds.base import SCALES, CannotMirror
from harness.kinds.rounding import SCALED_CACHE_DTYPES
from harness.tracer.mirror import check_spec
from harness.tracer.model.adapter import adapter_files
from harness.tracer.model.checkpoint import checkpoint_files
from harness.tracer.model.oracle import Tracer, tracer_of
from harness.tracer.model.spec import SPEC_FILE, VERSION, TracerSpec, spec_from_json
from harness.util.errors import UsageError
from harness.util.files import find_file, read_text, write_atomic

MAX_SPEC_BYTES = 2**20


def write_folder(spec: TracerSpec, folder: Path) -> None:
    for name, content in checkpoint_files(tracer_of(spec)).items():
        write_atomic(folder / name, content)


@lru_cache(maxsize=8)
def _content_hash(spec: TracerSpec) -> str:
    return hashlib.sha256(b"".join(checkpoint_files(tracer_of(spec)).values())).hexdigest()[:16]


def cached_folder(spec: TracerSpec) -> Path:
    """Returns its place in the user's cache. Named by its contents, it cannot hold other weights than the oracle's."""
    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvharness")
    return cache / f"tracer-{_content_hash(spec)}"


def adapter_folder(tracer: Tracer, adapter: str) -> Path:
    """Writes an adapter's folder beside the tracer's, and likewise names it by its contents."""
    files = adapter_files(tracer, adapter)
    content_hash = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    folder = cached_folder(tracer.spec).with_name(f"adapter-{content_hash}")
    for name, content in files.items():
        write_atomic(folder / name, content)
    return folder


def read_folder(folder: Path) -> Tracer:
    path = find_file(folder, SPEC_FILE)
    if not path.is_file():
        raise UsageError(f"{folder} has no {SPEC_FILE}; write a tracer with `kvharness tracer MODEL --out DIR`")
    try:
        spec = spec_from_json(read_text(path, MAX_SPEC_BYTES))
        if spec.version != VERSION:
            raise CannotMirror(f"it is of version {spec.version}, not {VERSION}")
        check_spec(spec)
        if spec.kv_cache_dtype in SCALED_CACHE_DTYPES and not spec.scaled and SCALES not in spec.not_mirrored:
            spec = replace(spec, not_mirrored=(*spec.not_mirrored, SCALES))  # An older folder does not say so.
        return tracer_of(spec)
    except (CannotMirror, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise UsageError(f"{path} does not describe a tracer ({error}); write it again") from error
