"""Holds what a benchmark is given and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """`sample` cuts a benchmark down to so many trials. `names` picks among its cases."""

    folder: Path
    overrides: Sequence[str] = ()
    names: Sequence[str] = ()
    sample: int | None = None
    lanes: int = 1

    @property
    def is_whole(self) -> bool:
        return not (self.overrides or self.names or self.sample)


@dataclass
class Table:
    """`rows` go to the terminal. `figures` and `notes`, which give the method, go to docs/results.md.

    Each of `misses` is a target that was missed or a cell that could not run.
    """

    title: str
    header: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    figures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)

    def print(self) -> None:
        print(f"## {self.title}\n")
        for row in (self.header, ["---"] * len(self.header), *self.rows):
            print("|", " | ".join(map(str, row)), "|")
        print()
        for what, figure in self.figures.items():
            print(f"- {what}: {figure}")
        for miss in self.misses:
            print("- **MISS**", " ".join(miss.split()))
        print(flush=True)
