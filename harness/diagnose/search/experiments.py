"""Finds what a failure needs: what it goes away without, on a fresh engine.

A setting is only a number here, so nothing can depend on its name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Literal

from harness.cases.failure import Failure, Rounds, Symptom, blocks_taken, prompt_tokens
from harness.cases.reduce import alone, ending_at, resized
from harness.cases.trials import Outcome, plays_of
from harness.core.evidence import Geometry
from harness.core.trace import Fault
from harness.tracer import conditions as c

USUAL_BLOCK_TOKENS = 16
# A pool grows by so much that the same requests neither go round it nor reach its top.
SMALL_POOL_GROWTH = 32
POOL_GROWTH = 4
MAX_DECODED_TOKENS = 512
NEEDS = {
    "graphs": "CUDA graphs",
    "async_scheduling": "async scheduling",
    "dcp": "decode context parallelism",
    "tp": "tensor parallelism",
    "pp": "pipeline parallelism",
    "connector": "the KV connector",
    "padding": "padding",
    "split": "blocks split into kernel blocks",
    "second block": "a second block",
    "long prompt": "a prompt beyond one chunk",
    "window": "a sliding window",
    "beyond window": "a sequence beyond the window",
    "company": "more than one request",
    "parted prefix": "prompts that part inside a block",
    "preemption": "a preemption",
    "high ids": "high block ids",
    "recycled": "a recycled pool",
    "same batch": "requests that run together",
    "wide batch": "a wide batch",
    "cache hit": "prefix caching",
    "long context": "a long context",
    "in decode": "a decode step",
    "in prefill": "a prefill step",
}
POOL_NEEDS = {"recycled", "high ids"}


class Feature(StrEnum):
    """Names what an experiment can take away from an engine."""

    PADDING = auto()
    SPLIT = auto()
    WINDOW = auto()
    NARROW_WINDOW = auto()
    CHUNKS = auto()
    PREFIX_CACHING = auto()
    WIDE_BATCHES = auto()
    GRAPHS = auto()
    ASYNC_SCHEDULING = auto()
    TP = auto()
    PP = auto()
    DCP = auto()
    CONNECTOR = auto()


OF_A_DEPLOYMENT = (Feature.GRAPHS, Feature.ASYNC_SCHEDULING, Feature.DCP, Feature.TP, Feature.PP, Feature.CONNECTOR)


@dataclass(frozen=True)
class Change:
    """Takes a feature away. `size` is that of the block, window, chunk or batch that the engine gets instead."""

    without: Feature
    size: int = 0

    @property
    def alters_the_model(self) -> bool:
        return self.without in (Feature.WINDOW, Feature.NARROW_WINDOW)

    def took_effect(self, geometry: Geometry, chunked: bool) -> bool:
        """Checks the engine, which may overrule a flag, as it does the block size of a hybrid model."""
        effects = {
            Feature.PADDING: not is_padded(geometry),
            Feature.SPLIT: not is_split(geometry),
            Feature.WINDOW: geometry.lacks_window,
            Feature.NARROW_WINDOW: geometry.window_tokens == self.size,
            Feature.CHUNKS: not chunked,
            Feature.PREFIX_CACHING: geometry.prefix_caching is False,
            Feature.WIDE_BATCHES: geometry.max_requests == self.size,
        }
        return effects.get(self.without, self.without not in deployed_features(geometry))


@dataclass(frozen=True)
class PoolSize:
    max_model_tokens: int
    blocks: int

    @classmethod
    def for_one_request(cls, geometry: Geometry, blocks: int) -> "PoolSize":
        """Adds block 0, which vLLM holds back, and one block for each window, which may straddle a boundary."""
        spare = 1 + sum(bool(group.window_tokens) for group in geometry.groups)
        return cls(blocks * (geometry.block_tokens or 0), blocks * len(geometry.groups) + spare)


@dataclass(frozen=True)
class Setup:
    """Lists the suspect's settings that are kept. The others stand as in the baseline."""

    kept: tuple[int, ...]
    pool: PoolSize | None = None
    change: Change | None = None


def is_padded(geometry: Geometry) -> bool:
    group = geometry.attention
    return group is not None and (group.padded_page_bytes or 0) > (group.page_bytes or 0) > 0


def is_split(geometry: Geometry) -> bool:
    group = geometry.attention
    return group is not None and (group.block_tokens or 0) > (group.kernel_block_tokens or 0) > 0


def kernel_block_tokens(geometry: Geometry) -> int:
    group = geometry.attention
    return (group and (group.kernel_block_tokens or group.block_tokens)) or USUAL_BLOCK_TOKENS


def deployed_features(geometry: Geometry) -> set[Feature]:
    """Returns the features of a deployment that any of its workers has."""
    features: set[Feature] = set()
    for worker in geometry.workers:
        is_on = {
            Feature.GRAPHS: worker.cuda_graphs not in (None, "off"),
            Feature.ASYNC_SCHEDULING: worker.async_scheduling,
            Feature.TP: (worker.tp or 1) > 1,
            Feature.PP: (worker.pp or 1) > 1,
            Feature.DCP: (worker.dcp or 1) > 1,
            Feature.CONNECTOR: worker.kv_connector not in (None, "off"),
        }
        features.update(filter(is_on.get, is_on))
    return features


# Plays rounds on a fresh engine, at most that many times. It returns None without time or without an engine.
Rerun = Callable[[Setup, Rounds, int], Outcome | None]


@dataclass(frozen=True)
class Experiment:
    """Records one trial. `name` is a key of NEEDS, `need` says it for this failure, and `change` took it away."""

    name: str
    need: str
    change: str
    failure: Literal["gone", "stays", "untested"]


@dataclass
class Experimenter:
    """Takes away each thing that the smallest case has. `fault` and `wrong_widths` come from a tracer's whole check."""

    setup: Setup
    failure: Failure
    fault: Fault | None
    wrong_widths: frozenset[int]
    rerun: Rerun
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.geometry = self.failure.geometry
        self.requests = self.failure.requests
        self.longest_sequence = max(len(request.prompt) + request.max_tokens for request in self.requests)
        self.run_together = any(len(each.requests) > 1 for each in self.failure.rounds)
        self.experiments: list[Experiment] = []

    def run_all(self) -> tuple[Experiment, ...]:
        self._deployment()
        self._pages()
        self._window()
        self._chunks()
        self._pool()
        self._scheduling()
        if self.failure.is_lone and not self._needs(*POOL_NEEDS):
            self._context()
            self._phase()
        return tuple(self.experiments)

    def _needs(self, *names: str) -> bool:
        return not needed(self.experiments).isdisjoint(names)

    def _try(self, name: str, change: str, setup: Setup, rounds: Rounds | None = None, need: str = "") -> None:
        self.say(f"Trying it {change}")
        rounds = self.failure.rounds if rounds is None else rounds
        plays = 1 if name == "company" else plays_of(rounds)  # A second play would have had company.
        outcome = self.rerun(setup, rounds, plays) if rounds else None
        self.experiments.append(Experiment(name, need or NEEDS[name], change, self._result(setup, outcome)))

    def _result(self, setup: Setup, outcome: Outcome | None) -> Literal["gone", "stays", "untested"]:
        if outcome is None:
            return "untested"
        if setup.change and not setup.change.took_effect(outcome.geometry, c.LATER_CHUNK in outcome.conditions):
            return "untested"
        if self.failure.symptom in outcome.failures:
            return "stays"
        if outcome.failures or outcome.failed_request:
            return "untested"
        return "gone"

    def _without(self, feature: Feature, size: int = 0) -> Setup:
        return replace(self.setup, change=Change(feature, size))

    def _in_one_chunk(self, tokens: int) -> Setup:
        return self._without(Feature.CHUNKS, max(tokens, self.geometry.chunk_tokens or 0))

    def _deployment(self) -> None:
        features = deployed_features(self.geometry)
        for feature in OF_A_DEPLOYMENT:
            is_implied = feature is Feature.TP and self._needs("dcp")  # That divides the work among the same workers.
            if feature in features and not is_implied:
                self._try(feature.value, f"without {NEEDS[feature]}", self._without(feature))

    def _pages(self) -> None:
        if is_padded(self.geometry):
            self._try("padding", "without padding", self._without(Feature.PADDING))
        if is_split(self.geometry):
            tokens = kernel_block_tokens(self.geometry)
            setup = self._without(Feature.SPLIT, tokens)
            if setup.pool:
                blocks = setup.pool.blocks * (self.geometry.block_tokens or tokens) // tokens
                setup = replace(setup, pool=replace(setup.pool, blocks=blocks))
            self._try("split", f"with blocks of {tokens}", setup)

    def _window(self) -> None:
        window = self.geometry.window_tokens
        if not window:
            return
        self._try("window", "without the window", self._without(Feature.WINDOW))
        longest = self.longest_sequence
        if self._needs("window") and longest > window:
            self._try("beyond window", f"with a window of {longest}", self._without(Feature.NARROW_WINDOW, longest))

    def _chunks(self) -> None:
        chunk = self.geometry.chunk_tokens
        is_long = chunk is not None and any(len(request.prompt) > chunk for request in self.requests)
        if is_long or c.LATER_CHUNK in self.failure.conditions:  # The steps of a round that crashes are lost.
            need = "" if is_long else "a prompt that is prefilled in several chunks"
            setup = self._in_one_chunk(prompt_tokens(self.failure.rounds) + len(self.requests))
            self._try("long prompt", "with every prompt in one chunk", setup, need=need)

    def _pool(self) -> None:
        blocks = self.geometry.blocks
        longest = self.geometry.max_model_tokens
        highest = self.failure.highest_block
        if not (blocks and longest and self.geometry.block_tokens):
            return

        def with_blocks(name: str, count: int, need: str = "") -> None:
            setup = replace(self.setup, pool=PoolSize(longest, count))
            self._try(name, f"with {count:,} blocks in place of {blocks:,}", setup, need=need)

        if self.setup.pool or 2 * highest >= blocks:
            larger = blocks * (SMALL_POOL_GROWTH if self.setup.pool else POOL_GROWTH)
            only_in_last_block = self.fault is not None and c.LAST_BLOCK in self.fault.conditions
            if len(self.requests) > 1 and self.failure.on_recycled_blocks and not only_in_last_block:
                with_blocks("recycled", larger)
            else:
                with_blocks("high ids", larger, "block ids at the top of the pool")

        # A pool that just holds the largest round leaves out all higher ids.
        block = self.geometry.block_tokens
        largest_round = max(blocks_taken((each,), block) for each in self.failure.rounds)
        least = PoolSize.for_one_request(self.geometry, max(largest_round, math.ceil(longest / block))).blocks
        if least < highest and not (self.setup.pool or self._needs(*POOL_NEEDS)):
            with_blocks("high ids", least)

    def _scheduling(self) -> None:
        failure = self.failure
        if len(self.requests) > 1 and not self._needs(*POOL_NEEDS):
            rounds = alone(failure.request, failure.rounds[-1].preempt_after)
            self._try("company", "with the wrong request alone", self.setup, rounds)
        if self.run_together:
            self._try("same batch", "with one request a batch", self._without(Feature.WIDE_BATCHES, 1))
        width = min(self.wrong_widths, default=len(failure.rounds[-1].requests)) - 1
        if self._needs("same batch") and width > 1:
            setup = self._without(Feature.WIDE_BATCHES, width)
            self._try("wide batch", f"with {width} requests a batch", setup, need=f"a batch of over {width} requests")
        if any(each.preempt_after for each in failure.rounds):
            rounds = tuple(replace(each, preempt_after=None) for each in failure.rounds)
            self._try("preemption", "without the preemption", self.setup, rounds)
        if c.AFTER_HIT in failure.conditions or (failure.symptom is Symptom.CRASH and len(self.requests) > 1):
            self._try("cache hit", "without prefix caching", self._without(Feature.PREFIX_CACHING))

    @property
    def _right_up_to(self) -> int:
        """Returns the context up to which no step was ever seen wrong."""
        if self.fault:
            return min(self.failure.position, self.fault.contexts[0] - 1)
        return self.failure.position

    def _context(self) -> None:
        tokens = self._right_up_to
        block = kernel_block_tokens(self.geometry)
        if tokens < block:
            return
        edges = {"beyond window": self.geometry.window_tokens, "long prompt": self.geometry.chunk_tokens}
        if any(self._needs(name) and tokens < (edge or 0) + 2 * block for name, edge in edges.items()):
            return  # That need says it already.
        name = "second block" if tokens < 2 * block else "long context"
        need = NEEDS[name] if tokens == block else f"a context over {tokens:,} tokens"
        self._try(
            name, f"with a context of up to {tokens:,}", self.setup, ending_at(self.failure.request, tokens), need
        )

    def _phase(self) -> None:
        """Computes the wrong position in the other phase, if every wrong step that was seen is in one."""
        failure = self.failure
        request = replace(failure.request, prompt=(*failure.request.prompt, *failure.answer))
        if self.fault and self.fault.phase == "prefill":
            length = max(self._right_up_to, 1)
            steps = max(failure.context - length + 1, 2)
            rounds = resized(request, length, steps) if steps <= MAX_DECODED_TOKENS else ()
            self._try("in prefill", "with that position decoded", self.setup, rounds)
        elif (self.fault or failure).phase == "decode" and not self._needs("long prompt"):
            setup = self._in_one_chunk(self.longest_sequence + 1)  # A last chunk of one token would be a decode.
            rounds = resized(replace(request, echo=True), max(failure.context, 2), 1)
            self._try("in decode", "with that position prefilled", setup, rounds)


def needed(experiments: tuple[Experiment, ...] | list[Experiment]) -> set[str]:
    return {experiment.name for experiment in experiments if experiment.failure == "gone"}


def needs_in_words(experiments: tuple[Experiment, ...]) -> tuple[str, ...]:
    """Says each need. A phase joins its context: "a context over 256 tokens, in decode"."""
    phrases = {experiment.name: experiment.need for experiment in experiments if experiment.failure == "gone"}
    for phase in ("in decode", "in prefill"):
        if phase in phrases and "long context" in phrases:
            del phrases[phase]
            phrases["long context"] += f", {phase}"
    return tuple(phrases.values())
