"""Puts a tracer's result into words and into a map. Errors are given as multiples of the bound."""

from bisect import bisect_left
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.core.trace import Trace
from harness.util.text import count, shell
from harness.verdict.tracer import place_in_words

TIMES = "\N{MULTIPLICATION SIGN}"
IN_JSON = ["seed", "requests", "prefill_steps", "decode_steps", "wrong_steps", "longest_context"]
IN_JSON += ["widest_batch", "largest_error", "bound", "seconds", "seconds_to_alarm", "shrunk"]
IN_JSON += ["interpreted", "stand_ins", "not_mirrored", "in_flight", "smallest", "stopped_early"]


def error_in_words(times_bound: float) -> str:
    """Writes an error as a share of the bound, or as a multiple of it."""
    if times_bound < 0.01:
        return "<1%"
    if times_bound <= 1:
        return f"{times_bound:.0%}"
    if times_bound < 10:
        return f"{times_bound:.1f}{TIMES}"
    if times_bound < 1e5:
        return f"{times_bound:,.0f}{TIMES}"
    return f">99,999{TIMES}"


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
        """Returns this failure's script. One that an earlier failure left is not offered."""
        if self.bundle and self.trace.smallest and (self.bundle / "replay.py").is_file():
            return self.bundle / "replay.py"
        return None

    @property
    def replay_command(self) -> str:
        return shell(["python", str(self.replay)]) if self.replay else ""

    @property
    def shrunk(self) -> str:
        return f"The tracer has {', '.join(self.trace.shrunk)}." if self.trace.shrunk else ""

    @property
    def extent(self) -> str:
        trace = self.trace
        text = f"{trace.prefill_steps:,} prefill and {trace.decode_steps:,} decode steps"
        text += f" of {count(trace.requests, 'request')}"
        text += f", at contexts of up to {trace.longest_context:,} tokens"
        if trace.widest_batch:
            text += f", in batches of up to {trace.widest_batch}"
        return f"{text}. Seed {trace.seed}, {trace.seconds:.0f} s."

    def findings(self) -> list[str]:
        """Lists what the verdict's reason leaves out."""
        trace = self.trace
        findings = []
        if trace.fault and trace.fault.conditions:
            findings.append(f"Every wrong step had: {'; '.join(trace.fault.conditions)}.")
        if trace.in_flight:
            findings.append(f"In flight at the crash: {'; '.join(trace.in_flight)}.")
        if trace.smallest:
            findings.append(f"Smallest case: {trace.smallest}.")
        return findings

    def as_json(self) -> dict[str, Any]:
        trace = self.trace
        return {name: getattr(trace, name) for name in IN_JSON} | {
            "times_bound": self.times_bound,
            "fault": trace.fault and asdict(trace.fault),
            "drafts": trace.drafts and asdict(trace.drafts),
            "replay": self.replay and str(self.replay),
            "conditions": trace.coverage.counts,
            "pairs_not_covered": trace.coverage.pairs_missing,
        }


def smallest_column(trace: Trace, phase: str) -> int | None:
    """Finds the column of the map in which the smallest case goes wrong."""
    if not (trace.error_map and trace.smallest_step and trace.smallest_step[0] == phase):
        return None
    return bisect_left(trace.error_map.contexts, trace.smallest_step[1])
