"""Reading users' files as they save them, and writing ours whole or not at all."""

import hashlib
import io
import json
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.util.errors import UsageError

MAX_FILE_BYTES = 512 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_CHARS = 64_000_000
MAX_JSON_DEPTH = 100


def _too_large(path: Path, max_bytes: int) -> UsageError:
    limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
    return UsageError(f"{path}: larger than the limit of {limit}")


def _not_utf8(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8")


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """UTF-8, or the encoding that a BOM names. Every line ends in `\\n`."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe.
            content = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    if max(size, len(content)) > max_bytes:
        raise _too_large(path, max_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        raise _not_utf8(path, content.count(b"\n", 0, error.start) + 1) from error


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """As `read_text`, but one line at a time: the number and the stripped text of each that is not blank."""
    number = 1
    chars = 0
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise _too_large(path, MAX_FILE_BYTES)
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
            while line := text.readline(MAX_LINE_CHARS + 1):
                if len(line) > MAX_LINE_CHARS:
                    raise UsageError(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters")
                chars += len(line)
                if chars > MAX_FILE_BYTES:  # A pipe has no size.
                    raise _too_large(path, MAX_FILE_BYTES)
                line.encode()  # Fails on a byte that was not decoded, now that its line is known.
                if line := line.removeprefix("\ufeff").strip():  # Joined files keep their BOMs.
                    yield number, line
                number += 1
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise _not_utf8(path, number) from error


def usable_path(key: str, value: str) -> Path:
    """Expands `~`, and refuses a name that is too long or a user who is not known."""
    try:
        path = Path(value).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{key}={value[:200]}: {getattr(error, 'strerror', error)}") from error
    return path


def find_file(folder: Path, *names: str) -> Path:
    """The file with one of these names in any letter case. If there is none, the first name's path."""
    exact = folder / names[0]
    if exact.exists() or not folder.is_dir():
        return exact
    wanted = {name.lower() for name in names}
    matches = sorted(path for path in folder.iterdir() if path.name.lower() in wanted)
    if len(matches) > 1:
        raise UsageError(f"{folder} holds both {matches[0].name} and {matches[1].name}; keep one")
    return matches[0] if matches else exact


def lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Of two spellings, the one in lower case wins."""
    return {key.lower(): values.get(key.lower(), value) for key, value in values.items()}


def _fits(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_fits(child, levels - 1) for child in children if isinstance(child, dict | list))


def parse_json(text: str) -> Any:
    """Raises ValueError, also past the limit on nesting."""
    with suppress(RecursionError):
        value = json.loads(text)
        brackets = text.count("[") + text.count("{")
        if brackets <= MAX_JSON_DEPTH or _fits(value, MAX_JSON_DEPTH):
            return value
    raise ValueError(f"nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def parse_jsonl(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object, with top-level keys in lower case."""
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


def at_most(path: Path, lines: Iterator[tuple[int, str]], max_lines: int) -> Iterator[tuple[int, str]]:
    for number, line in lines:
        if number > max_lines:
            raise UsageError(f"{path}: more than the limit of {max_lines:,} lines")
        yield number, line


def read_jsonl(path: Path, max_lines: int = MAX_LINES) -> Iterator[tuple[int, dict[str, Any]]]:
    """For a file that may be held whole, so that one past a limit is refused before its first row."""
    lines = list(at_most(path, read_lines(path), max_lines))
    yield from parse_jsonl(path, iter(lines))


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
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
