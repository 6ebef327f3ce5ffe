"""A run's index.html, kept compressed in its folder for history to link to. It outlives the cells' own files."""

import gzip
import zlib
from pathlib import Path

from harness.store.figures import figures_path
from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.util.files import write_atomic


def page_path(run: RunFolder, manifest: Manifest) -> Path:
    return run.path / "pages" / f"{figures_path(run, manifest).stem}.html.gz"


def save_page(run: RunFolder, manifest: Manifest, page: bytes) -> None:
    write_atomic(page_path(run, manifest), gzip.compress(page, compresslevel=6, mtime=0))


def load_page(run: RunFolder, manifest: Manifest) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        return gzip.decompress(page_path(run, manifest).read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None
