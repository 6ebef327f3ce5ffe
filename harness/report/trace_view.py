"""A tracer's result as every format shows it. Errors are given as multiples of the bound."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.core.trace import Trace
from harness.util.text import count, number, shell
from harness.verdict.tracer import place_in_words


@dataclass(frozen=True)
class MapSquare:
    """`depth` runs from 0 to 1: up to the bound if the square is right, and up to 100 times it if it is `wrong`."""

    text: str
    wrong: bool = False
    depth: float | None = None


def error_in_words(times_bound: float) -> str:
    """A share of the bound, or a multiple of it."""
    if times_bound < 0.01:
        return "<1%"
    if times_bound <= 1:
        return f"{times_bound:.0%}"
    multiple = number(times_bound) if times_bound < 1e5 else ">99,999"
    return f"{multiple}\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class TraceView:
    trace: Trace
    bundle: Path | None = None

    @property
    def times_bound(self) -> float:
        return self.trace.largest_error / self.trace.bound

    @property
    def error(self) -> str:
        return error_in_words(self.times_bound)

    @property
    def place(self) -> str:
        return place_in_words(self.trace.fault) if self.trace.fault else ""

    @property
    def replay(self) -> Path | None:
        script = self.bundle and self.bundle / "replay.py"
        return script if script and self.trace.smallest and script.is_file() else None

    @property
    def replay_command(self) -> str:
        return shell(["python", str(self.replay)]) if self.replay else ""

    @property
    def shrunk(self) -> str:
        return f"The tracer has {', '.join(self.trace.shrunk)}." if self.trace.shrunk else ""

    @property
    def extent(self) -> str:
        trace = self.trace
        steps = f"{trace.prefill_steps:,} prefill and {trace.decode_steps:,} decode steps"
        batches = f", in batches of up to {trace.widest_batch}" if trace.widest_batch else ""
        contexts = f"at contexts of up to {trace.longest_context:,} tokens{batches}"
        return f"{steps} of {count(trace.requests, 'request')}, {contexts}. Seed {trace.seed}, {trace.seconds:.0f} s."

    @property
    def pairs(self) -> str:
        coverage = self.trace.coverage
        total = coverage.pairs_seen + len(coverage.pairs_missing)
        return f"{coverage.pairs_seen} of {total} pairs of conditions occurred." if total else ""

    def findings(self) -> Iterator[str]:
        """What the verdict's reason leaves out."""
        fault = self.trace.fault
        if fault and fault.conditions:
            yield f"Every wrong step had: {'; '.join(fault.conditions)}."
        if self.trace.smallest:
            yield f"Smallest case: {self.trace.smallest}."

    def map_rows(self, phase: str) -> Iterator[tuple[str, list[MapSquare]]]:
        error_map = self.trace.error_map
        if error_map is None:
            return
        for (layer, head), errors in zip(error_map.rows, getattr(error_map, phase), strict=False):
            yield f"L{layer} H{head}", [self._square(error) for error in errors]

    def _square(self, error: float | None) -> MapSquare:
        if error is None:
            return MapSquare("")
        times = error / self.trace.bound
        depth = times if times <= 1 else min(math.log10(times) / 2, 1)
        words = f"{times / 1000:.0f}k\N{MULTIPLICATION SIGN}" if 1000 <= times < 1e6 else error_in_words(times)
        return MapSquare(words, times > 1, round(depth, 1))

    def as_json(self) -> dict[str, Any]:
        trace = self.trace
        copied = ("seed", "requests", "prefill_steps", "decode_steps", "wrong_steps", "longest_context", "widest_batch")
        return {
            **{name: getattr(trace, name) for name in copied},
            "largest_error": trace.largest_error,
            "bound": trace.bound,
            "times_bound": self.times_bound,
            "seconds": trace.seconds,
            "seconds_to_alarm": trace.seconds_to_alarm,
            "shrunk": trace.shrunk,
            "interpreted": trace.interpreted,
            "stand_ins": trace.stand_ins,
            "fault": trace.fault and asdict(trace.fault),
            "smallest": trace.smallest,
            "replay": self.replay and str(self.replay),
            "conditions": trace.coverage.counts,
            "pairs_not_covered": trace.coverage.pairs_missing,
        }
