"""Reads users' files as they save them, and writes ours whole or not at all."""

from __future__ import annotations

import hashlib
import io
import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from harness.util.errors import UsageError

MAX_FILE_BYTES = 512 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_CHARS = 64_000_000
MAX_JSON_DEPTH = 100
CHUNK_BYTES = 2**20


def _text_chunks(path: Path, max_bytes: int) -> Iterator[str]:
    """Decodes a file as UTF-8, or as its BOM says. Every line ends in `\\n`."""
    import webencodings  # A broken night's notice imports this module where nothing is installed.

    limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    lines = chars = 0
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none, so the text is counted too.
            chunks, _ = webencodings.iter_decode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8", "strict")
            for chunk in chunks:
                lines += chunk.count("\n")
                chars += len(chunk)
                if max(size, chars) > max_bytes:
                    raise UsageError(f"{path}: larger than the limit of {limit}")
                yield newlines.decode(chunk)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        lines += error.object.count(b"\n", 0, error.start)
        raise UsageError(f"{path}, line {lines + 1}: not UTF-8 text; save it as UTF-8") from error
    yield newlines.decode("", final=True)


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    return "".join(_text_chunks(path, max_bytes))


def read_lines(path: Path, max_lines: int = MAX_LINES) -> Iterator[tuple[int, str]]:
    """Yields the number and the stripped text of each line that is not blank."""
    number = 0
    rest = ""
    for chunk in chain(_text_chunks(path, MAX_FILE_BYTES), ["\n"]):
        *lines, rest = (rest + chunk).split("\n")
        if len(rest) > MAX_LINE_CHARS:
            where = f"{path}, line {number + len(lines) + 1}"
            raise UsageError(f"{where}: longer than the limit of {MAX_LINE_CHARS:,} characters")
        for line in lines:
            number += 1
            if text := line.removeprefix("\ufeff").strip():  # Joined files keep their BOMs.
                if number > max_lines:
                    raise UsageError(f"{path}: more than the limit of {max_lines:,} lines")
                yield number, text


def usable_path(key: str, value: str) -> Path:
    """Expands `~`, and refuses a name that is too long or a user who is not known."""
    try:
        path = Path(value).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{key}={value[:200]}: {getattr(error, 'strerror', error)}") from error
    return path


def find_file(folder: Path, *names: str) -> Path:
    """Finds the file with one of these names in any letter case, or else returns the first name's path."""
    exact = folder / names[0]
    if exact.exists() or not folder.is_dir():
        return exact
    wanted = {name.lower() for name in names}
    matches = sorted(path for path in folder.iterdir() if path.name.lower() in wanted)
    if len(matches) > 1:
        raise UsageError(f"{folder} holds both {matches[0].name} and {matches[1].name}; keep one")
    return matches[0] if matches else exact


def lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Puts the keys in lower case. Of two spellings, the one that is so already wins."""
    return {key.lower(): values.get(key.lower(), value) for key, value in values.items()}


def _fits(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_fits(child, levels - 1) for child in children if isinstance(child, dict | list))


def parse_json(text: str) -> Any:
    """Parses JSON, and also raises ValueError past the limit on nesting."""
    with suppress(RecursionError):
        value = json.loads(text)
        brackets = text.count("[") + text.count("{")
        if brackets <= MAX_JSON_DEPTH or _fits(value, MAX_JSON_DEPTH):
            return value
    raise ValueError(f"nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def _json_lines(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in lines:
        try:
            row = parse_json(line)
        except json.JSONDecodeError as error:
            is_open = line.startswith("{") and not line.endswith(("}", "},"))
            is_cut = number > 1 and is_open and next(lines, None) is None
            cause = "the last line is cut off" if is_cut else "not one JSON object per line"
            raise UsageError(f"{path}, line {number}: {cause} ({error.msg})") from error
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from error
        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {number}: expected a JSON object")
        yield number, lower_keys(row)


def _json_array(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        items = parse_json(text)
    except ValueError as error:
        cause = "not JSON" if text.endswith("]") else "the array is cut off"
        raise UsageError(f"{path}: {cause} ({error})") from error
    if len(items) > MAX_LINES:
        raise UsageError(f"{path}: more than the limit of {MAX_LINES:,} items")
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise UsageError(f"{path}, item {number}: expected a JSON object")
        yield number, lower_keys(item)


def read_jsonl(path: Path, max_lines: int = MAX_LINES) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each line's number and object. A file past a limit is refused before its first row."""
    yield from _json_lines(path, iter(list(read_lines(path, max_lines))))


def stream_rows(path: Path) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """Reads JSON objects, a line each or as one array, and says whether their numbers count a `line` or an `item`."""
    lines = read_lines(path)
    first = list(islice(lines, 1))
    if first and first[0][1].startswith("["):
        return "item", _json_array(path, read_text(path).strip())
    return "line", _json_lines(path, chain(first, lines))


def write_atomic(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(value: object) -> str:
    """Returns a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
