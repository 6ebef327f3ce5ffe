"""Records the code that an engine ran, so that a reviewer can find it again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """Names one piece of code. What could not be found out is None."""

    role: str  # The package's own name, or `backend`, `connector`, `allocator` or `PYTHONPATH` for a user's code.
    name: str = ""  # Of a user's code.
    version: str | None = None
    commit: str | None = None
    dirty: bool | None = None  # Whether the code differed from `commit`.
