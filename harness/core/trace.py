"""Records what was asked of a tracer, and what the check of its answers came to."""

from dataclasses import dataclass, field
from typing import Any, Literal

CALLS_AFTER_TOKENS = 2


@dataclass(frozen=True)
class Options:
    """Holds what a client may ask for besides a greedy stream with all top logprobs. The names are the API's."""

    no_logprobs: bool = False
    logprobs: int | None = None  # None asks for as many as the server gives.
    logprob_token_ids: tuple[int, ...] = ()
    temperature: float = 0.0
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    structured_outputs: bool = False  # A regular expression allows a third of the tokens at each step.
    stop: tuple[int, ...] = ()  # The tokens whose names are the stop strings.
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    repetition_detection: int = 0  # So many copies of one token end the answer.
    n: int = 1
    use_beam_search: bool = False
    stream: bool = True
    stream_interval: int = 1
    messages: bool = False  # It goes to the chat route.
    text: bool = False  # Its prompt is sent as text.
    truncate_prompt_tokens: bool = False  # A few tokens are sent before the prompt, for the server to cut off.
    priority: int = 0

    def changed(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(Options, name)}

    @property
    def may_stop(self) -> bool:
        return bool(self.stop or self.stop_token_ids or self.repetition_detection)

    @property
    def alters_logits(self) -> bool:
        """Says whether the next token may be another than the model's likeliest."""
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        masks = self.allowed_token_ids or self.bad_words or self.structured_outputs or self.min_tokens
        return bool(self.temperature or self.use_beam_search or self.logit_bias or penalises or masks)

    @property
    def asks_for_logprobs(self) -> bool:
        """Says no where the text shows how an answer ended, and where a grammar would mask the logprobs."""
        return not (self.no_logprobs or self.may_stop or self.structured_outputs)

    @property
    def has_top_logprobs(self) -> bool:
        return self.asks_for_logprobs and self.logprobs not in (0, 1) and not self.logprob_token_ids

    @property
    def is_judged_by_logprobs(self) -> bool:
        """Says whether right logprobs, and their top token at each step, are all that makes its answer right."""
        return self.has_top_logprobs and not self.alters_logits


@dataclass(frozen=True)
class TracerRequest:
    """Asks for an answer to a prompt of token ids. The first request of a round is its lead."""

    prompt: tuple[int, ...]
    max_tokens: int
    echo: bool = False  # The logprobs of every prompt position come back too.
    salt: str | None = None
    after_tokens: int = 0  # It is sent once the lead has this many tokens.
    cancel_after: int | None = None  # It is dropped once it has this many tokens.
    reuse: str | None = None  # How its prompt relates to an earlier one. This is only counted.
    adapter: str | None = None  # `NAME.VERSION`: that LoRA adapter is loaded under NAME before the round.
    abandon_at: int | None = None  # It is dropped once the lead has this many tokens.
    # What becomes of its KV cache between a prefill server and a decode server.
    transit: Literal["deliver", "cancel", "lose"] = "deliver"
    evicts: bool = False  # During its round, our own engine evicts and poisons each block as soon as it is free.
    options: Options = Options()


@dataclass(frozen=True)
class Round:
    """Holds requests that are in flight together."""

    requests: tuple[TracerRequest, ...]
    preempt_after: int | None = None  # All are preempted once the lead has this many tokens.
    reset_before: bool = False  # Empties the engine's own prefix cache, and leaves a connector's.
    together: bool = False  # The scheduler is paused until every request has arrived.
    exhaust_after: int | None = None  # Our scheduler withholds all free blocks once the lead has this many tokens.
    idle_s: float = 0.0  # The server gets nothing for this long before the round.
    calls: tuple[str, ...] = ()  # These routes are posted in turn once the lead has CALLS_AFTER_TOKENS.

    @property
    def takes_cues(self) -> bool:
        """Says no with a beam search, which vLLM turns into many requests without the client's fields."""
        return not any(request.options.use_beam_search for request in self.requests)


@dataclass(frozen=True)
class Fault:
    """Says where the errors lie. Everything counts from 0, and ranges include both ends."""

    layers: tuple[int, ...]
    kv_heads: tuple[int, ...]
    phase: str
    contexts: tuple[int, int]
    tokens: tuple[int, int] | None = None
    block: int | None = None  # Along the sequence.
    pool_block: int | None = None  # The id of the block that held it.
    hypothesis: str | None = None  # A mistake under which the oracle gives the server's logits.
    conditions: tuple[str, ...] = ()  # Those that held at every wrong step, and not at every step.
    nan: bool = False
    mistake: str | None = None  # The hypothesis's kind: "foreign", "window edge", "truncated" or "other".
    ranks: tuple[int, ...] = ()  # Of several workers, those whose caches the wrong logits read.


@dataclass(frozen=True)
class ErrorMap:
    """Holds the largest error by layer and KV head (rows) and by context length (columns).

    A column reaches up to its entry in `contexts`. None is a place that no step reached.
    """

    rows: tuple[tuple[int, int], ...]
    contexts: tuple[int, ...]
    prefill: tuple[tuple[float | None, ...], ...]
    decode: tuple[tuple[float | None, ...], ...]


@dataclass(frozen=True)
class Coverage:
    """Counts the checked steps that met each condition."""

    traced: bool  # Whether the worker reported every step. If not, the scheduler's part is unknown.
    counts: dict[str, int]
    pairs_seen: int = 0
    pairs_missing: tuple[tuple[str, str], ...] = ()
    required: tuple[str, ...] = ()  # The conditions that the server's settings call for.
    steps_lost: bool = False  # A worker that should report its steps did not.

    @property
    def missing(self) -> list[str]:
        return [condition for condition, count in self.counts.items() if not count]


@dataclass(frozen=True)
class Drafts:
    """Sums up the check of a draft model's tokens."""

    checked: int
    wrong: int
    largest_error: float
    contexts: tuple[int, int]  # The shortest and the longest with a wrong draft.
    conditions: tuple[str, ...]  # Those that held at every wrong draft, and not at every draft.


@dataclass(frozen=True)
class Trace:
    """Sums up the check of one server. Errors and `bound` are in units of the oracle's noise scale."""

    spec: str  # The tracer's JSON.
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
    false_hits: tuple[str, ...] = ()  # Prefix-cache hits on tokens that no earlier request had.
    coverage: Coverage = field(default_factory=lambda: Coverage(False, {}))
    error_map: ErrorMap | None = None
    fault: Fault | None = None
    smallest: str | None = None  # The reduced failure, in words.
    notes: tuple[str, ...] = ()
    interpreted: tuple[str, ...] = ()  # The Triton kernels that ran under its interpreter.
    stand_ins: tuple[str, ...] = ()  # What ran in the place of a GPU's compiled ops.
    # What the cell or its model has and this tracer lacks, such as "ALiBi" or "speculation=mtp".
    # Such a tracer cannot stand for the cell, so the probes run too.
    not_mirrored: tuple[str, ...] = ()
    smallest_step: tuple[str, int] | None = None  # The phase and context length of its wrong step.
    in_flight: tuple[str, ...] = ()  # The requests that were running when the engine crashed.
    effort: float = 1.0  # The check's settings, with which a diagnosis repeats it.
    preempt: bool | None = None
    layers: int | None = None
    drafts: Drafts | None = None
    wrong_tokens: tuple[str, ...] = ()  # Why some tokens are not among those that their requests allow.
    leaks_blocks: bool = False  # Some were still held after every request had ended.
    stopped_early: bool = False  # The first alarm ended the workload.
    imprecise_steps: int = 0  # They count as right only since the server may add up values in float16.

    @property
    def wrong_drafts(self) -> int:
        return self.drafts.wrong if self.drafts else 0

    @property
    def has_only_wrong_drafts(self) -> bool:
        return bool(self.wrong_drafts) and not (
            self.wrong_steps or self.false_hits or self.failures or self.leaks_blocks
        )

    @property
    def steps(self) -> int:
        return self.prefill_steps + self.decode_steps
