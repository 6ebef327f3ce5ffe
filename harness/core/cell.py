"""Describes one engine configuration, and what became of running it."""

import re
from dataclasses import dataclass, field
from typing import Literal, Self

from harness.core.evidence import Evidence
from harness.core.settings import TRACER
from harness.core.source import Source
from harness.core.trace import Trace

AUTO = "auto"
NONE = "none"
ON = "on"
OFF = "off"
NIXL = "NixlConnector"

# The fields of a cell that switch one of vLLM's features. None of them reaches the cell's baseline.
FEATURES = (
    "runner",
    "prefix_caching",
    "cuda_graphs",
    "chunk_size",
    "async_scheduling",
    "speculation",
    "cascade_attention",
    "kv_connector",
    "lora",
)
FLAG_PREFIX = "flags."


@dataclass(frozen=True)
class Speculation:
    method: str
    tokens: int = 3
    model: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Reads `METHOD[-TOKENS][:DRAFT_MODEL]`."""
        parts = re.fullmatch(r"(\w+)(?:-([0-9]{1,9}))?(?::(.+))?", text)
        return cls(parts[1], int(parts[2] or cls.tokens), parts[3]) if parts else None


@dataclass(frozen=True)
class Extension:
    """Says how to switch on an allocator or backend that is described in YAML, and how to prove that it is on."""

    name: str
    env: dict[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()
    python_path: tuple[str, ...] = ()
    class_path: str | None = None
    needs_cuda: bool = False
    proof_log: tuple[str, ...] = ()
    proof_modules: tuple[str, ...] = ()
    proof_worker: tuple[str, ...] = ()
    proof_absent: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cell:
    """Holds one point of the grid. `auto`, or None for a number, leaves the choice to the engine."""

    model: str
    platform: str
    dataset: str = TRACER
    dtype: str = AUTO
    kv_cache_dtype: str = AUTO
    tp: int = 1
    devices: str | None = None
    backend: str = AUTO
    block_size: int | None = None
    block_policy: str = "stock"
    padding: str = NONE
    layout: str = AUTO
    allocator: str = "stock"
    fault: str = NONE
    window: int | None = None
    max_model_len: int | None = None
    chunk_tokens: int | None = None
    pool_tokens: int | None = None
    python: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    extensions: tuple[Extension, ...] = ()
    window_layers: str = "all"
    layers: int | None = None  # The model's, where a forced window has to list them.
    runner: str = AUTO
    prefix_caching: str = AUTO
    cuda_graphs: str = AUTO
    chunk_size: str = AUTO  # Takes the place of `chunk_tokens`, which the baseline shares.
    async_scheduling: str = AUTO
    speculation: str = AUTO
    cascade_attention: str = AUTO
    kv_connector: str = AUTO
    lora: str = AUTO
    flags: tuple[tuple[str, str], ...] = ()  # Any other of vLLM's flags under test, by name.
    pp: int = 1
    dcp: int = 1  # Decode context parallelism reuses the workers of `tp`.
    # What the prefill server is given, where that differs from this cell.
    prefill: "Cell | None" = None

    @property
    def workers(self) -> int:
        """Counts the workers of one server."""
        return self.tp * self.pp

    @property
    def prefill_side(self) -> "Cell | None":
        """Returns the prefill server's settings, or None if one server does all the work."""
        if self.kv_connector != NIXL and "." not in self.kv_connector:
            return None
        return self.prefill or self

    @property
    def gpus_needed(self) -> int:
        """Counts the workers of all servers, each of which takes a GPU on that platform."""
        if prefill := self.prefill_side:
            return self.workers + prefill.workers
        return self.workers

    @property
    def is_evaluated(self) -> bool:
        """Tells whether it serves the real model too, and not only the tracer."""
        return self.dataset != TRACER

    @property
    def faulty(self) -> bool:
        return self.fault != NONE

    @property
    def features(self) -> dict[str, str]:
        """Returns the features that it does not leave to the engine, and its flags, by their config keys."""
        asked = {name: getattr(self, name) for name in FEATURES if getattr(self, name) != AUTO}
        return asked | {FLAG_PREFIX + name: value for name, value in self.flags}


@dataclass(frozen=True)
class Activity:
    """Counts what an engine's features did while it was measured. A count that it does not keep is None."""

    prefix_hit_tokens: int | None = None
    external_hit_tokens: int | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    graph_replays: int | None = None
    cascade_steps: int | None = None
    adapter_steps: int | None = None
    flags: tuple[str, ...] = ()  # Those of the cell's flags that its resolved config confirms.
    transferred_bytes: int | None = None  # What a connector loaded, if it keeps a count.
    failed_loads: int | None = None
    cancelled_loads: int | None = None  # Of requests that ended while their cache was in transit.
    stand_ins: tuple[str, ...] = ()  # What replaced a compiled op or a device on the CPU platform.
    workers: tuple["Activity", ...] = ()  # Each worker's own counts, with its role and rank.
    role: str = "server"
    rank: int = 0


@dataclass(frozen=True)
class Result:
    """Holds the outcome of one check. Under `error`, `evidence` may be partial.

    `crashes` counts the launches in a row in which the engine died.
    """

    state: Literal["measured", "unsupported", "error"]
    reason: str = ""
    evidence: Evidence = field(default_factory=Evidence)
    command: str = ""
    log_tail: str = ""
    crashes: int = 0
    seconds: float = 0.0
    finished_at: str = ""
    driver: str | None = None
    trace: Trace | None = None  # Of an engine that served a tracer.
    activity: Activity | None = None  # Of a measured cell with features.
    sources: tuple[Source, ...] = ()  # As they were when the engine started.
