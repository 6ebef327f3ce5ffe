"""A tracer's model folder: written whole or not at all, and read back."""

import os
import shutil
from pathlib import Path

from harness.tracer.mirror import check_spec
from harness.tracer.model.architectures import CannotMirror
from harness.tracer.model.checkpoint import write_checkpoint
from harness.tracer.model.oracle import Tracer, tracer_of
from harness.tracer.model.spec import SPEC_FILE, VERSION, TracerSpec, spec_from_json
from harness.util.errors import UsageError
from harness.util.files import find_file, read_text

MAX_SPEC_BYTES = 2**20


def write_folder(spec: TracerSpec, folder: Path) -> None:
    """Replaces an earlier tracer's files. The spec comes last, so a folder that has one is complete."""
    partial = folder / f".{os.getpid()}.partial"
    try:
        write_checkpoint(tracer_of(spec), partial)
        for file in sorted(partial.iterdir(), key=lambda file: file.name == SPEC_FILE):
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_folder(folder: Path) -> Tracer:
    path = find_file(folder, SPEC_FILE)
    if not path.is_file():
        raise UsageError(f"{folder} has no {SPEC_FILE}; write a tracer with `kvharness tracer MODEL --out DIR`")
    try:
        spec = spec_from_json(read_text(path, MAX_SPEC_BYTES))
        if spec.version != VERSION:
            raise CannotMirror(f"it is of version {spec.version}, not {VERSION}")
        check_spec(spec)
        return tracer_of(spec)
    except (CannotMirror, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise UsageError(f"{path} does not describe a tracer ({error}); write it again") from error
