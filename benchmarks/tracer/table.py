"""What a part of the benchmark returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.common import print_table
from harness.engine.build import hardware


@dataclass
class Table:
    """`notes` give the method and the totals. Each of `misses` is a target missed or a cell that could not run."""

    title: str
    header: Sequence[str]
    rows: list[Sequence[object]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)

    def print(self) -> None:
        print(f"## {self.title} ({hardware('cpu')})\n")
        print_table(self.header, self.rows)
        print(" ".join(self.notes), end="\n\n")
        for miss in self.misses:
            print("- **MISS**", " ".join(miss.split()))
        print(flush=True)
