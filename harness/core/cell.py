"""One engine configuration, and what became of running it."""

from dataclasses import dataclass, field
from typing import Literal

from harness.core.evidence import Evidence
from harness.core.source import Source
from harness.core.trace import Trace

AUTO = "auto"
NONE = "none"


@dataclass(frozen=True)
class Extension:
    """An allocator or backend described in YAML: how to switch it on, and the proof that it is on."""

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
    """`auto` (None for a number) leaves the choice to the engine."""

    model: str
    platform: str
    dataset: str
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

    @property
    def faulty(self) -> bool:
        return self.fault != NONE


@dataclass(frozen=True)
class KnownFailure:
    reason: str
    link: str


@dataclass(frozen=True)
class Result:
    """`evidence` may be partial under `error`. `crashes` counts launches in a row that the engine died in."""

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
    sources: tuple[Source, ...] = ()  # As they were when the engine started.
