"""What was asked of a tracer, and what the check of its answers came to."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TracerRequest:
    """Greedy, by token ids. With `echo`, the logprobs of every prompt position come back too.

    It is sent when the first request of its round has `after_tokens` tokens, and dropped at `cancel_after` of its own.
    With `abandon_at` it is dropped when that first request has so many tokens, even if it has none of its own yet.
    `reuse` says how its prompt relates to an earlier one, which is only counted.
    `adapter` is a LoRA adapter's `NAME.VERSION`. That version is loaded under NAME before the round.
    """

    prompt: tuple[int, ...]
    max_tokens: int
    echo: bool = False
    salt: str | None = None
    after_tokens: int = 0
    cancel_after: int | None = None
    reuse: str | None = None
    adapter: str | None = None
    abandon_at: int | None = None


@dataclass(frozen=True)
class Round:
    """Requests in flight together. All are preempted when the first has `preempt_after` tokens."""

    requests: tuple[TracerRequest, ...]
    preempt_after: int | None = None
    reset_before: bool = False  # Empties the engine's own prefix cache, and leaves a connector's.


@dataclass(frozen=True)
class Fault:
    """Where the errors lie. Layers, KV heads, blocks and positions count from 0, and ranges include both ends.

    `block` counts along the sequence, and `pool_block` is the id of the one that held it.
    `hypothesis` is a mistake under which the oracle gives the server's logits.
    """

    layers: tuple[int, ...]
    kv_heads: tuple[int, ...]
    phase: str
    contexts: tuple[int, int]
    tokens: tuple[int, int] | None = None
    block: int | None = None
    pool_block: int | None = None
    hypothesis: str | None = None
    conditions: tuple[str, ...] = ()  # Those that held at every wrong step, and not at every step.
    nan: bool = False
    mistake: str | None = None  # The hypothesis's kind: "foreign", "window edge", "truncated" or "other".


@dataclass(frozen=True)
class ErrorMap:
    """The largest error by layer and KV head (rows) and by context length (columns, up to each of `contexts`).

    None is a place that no step reached.
    """

    rows: tuple[tuple[int, int], ...]
    contexts: tuple[int, ...]
    prefill: tuple[tuple[float | None, ...], ...]
    decode: tuple[tuple[float | None, ...], ...]


@dataclass(frozen=True)
class Coverage:
    """How many checked steps met each condition. Unless `traced`, the scheduler's part in them is not known."""

    traced: bool
    counts: dict[str, int]
    pairs_seen: int = 0
    pairs_missing: tuple[tuple[str, str], ...] = ()

    @property
    def missing(self) -> list[str]:
        return [condition for condition, count in self.counts.items() if not count]


@dataclass(frozen=True)
class Trace:
    """One server, held against its tracer's oracle. Errors and `bound` are in units of the oracle's noise scale.

    `spec` is the tracer's JSON. `false_hits` are prefix-cache hits on tokens that no earlier request had.
    """

    spec: str
    seed: int
    bound: float
    shrunk: tuple[str, ...] = ()
    requests: int = 0
    prefill_steps: int = 0
    decode_steps: int = 0
    wrong_steps: int = 0
    largest_error: float = 0.0
    longest_context: int = 0
    widest_batch: int = 0
    seconds: float = 0.0
    seconds_to_alarm: float | None = None
    complete: bool = False
    failures: tuple[str, ...] = ()
    false_hits: tuple[str, ...] = ()
    coverage: Coverage = field(default_factory=lambda: Coverage(False, {}))
    error_map: ErrorMap | None = None
    fault: Fault | None = None
    smallest: str | None = None  # The reduced failure, in words.
    notes: tuple[str, ...] = ()
    interpreted: tuple[str, ...] = ()  # The Triton kernels that ran under its interpreter.
    stand_ins: tuple[str, ...] = ()  # What ran in the place of a GPU's compiled ops.
    # What the cell or its model has and this tracer lacks, each as a short phrase: "ALiBi", "the draft model".
    # A tracer that lacks something cannot stand for the cell, so the probes run too.
    not_mirrored: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return self.prefill_steps + self.decode_steps
