"""The code that an engine ran, as a reviewer can find it again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """`role` is the package's own name, or `backend`, `allocator` or `PYTHONPATH` for a user's code, with its `name`.

    `dirty` says whether the code differed from `commit`. None is what could not be found out.
    """

    role: str
    name: str = ""
    version: str | None = None
    commit: str | None = None
    dirty: bool | None = None
