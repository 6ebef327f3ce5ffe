"""What a failure needs. A need is stated only if the failure goes away on a fresh engine when that is taken away."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from harness.core.evidence import Geometry
from harness.diagnose.search.locate import NEEDS, geometry_facts
from harness.diagnose.search.trials import Change, Feature, Setup, SmallPool

USUAL_BLOCK_TOKENS = 16
# How many times larger a pool has to be, so that the same requests neither go round it nor reach its top.
SMALL_POOL_GROWTH = 32
POOL_GROWTH = 4


class Edit(Enum):
    """Of a failure's requests."""

    NONE = auto()
    ALONE = auto()
    NO_PREEMPTION = auto()
    SHORTER = auto()  # Ends at the longest context that was never wrong.
    OTHER_PHASE = auto()  # Computes the wrong position in prefill instead of decode, or the other way round.


@dataclass(frozen=True)
class Profile:
    """What a reduced failure has, and so might need."""

    setup: Setup
    geometry: Geometry
    prompt_tokens: tuple[int, ...]  # Of each request.
    longest_sequence: int
    together: bool
    preempted: bool
    chunked: bool
    cache_hit: bool
    recycled: bool
    half_of_pool: bool
    right_up_to: int  # No wrong step was seen at this context or a shorter one.
    only_phase: str | None = None  # Of every wrong step that was seen.
    narrowest_batch: int = 1  # That a wrong step was seen in.


@dataclass(frozen=True)
class Outcome:
    """Of a trial in which every request was answered and judged."""

    fails: bool
    geometry: Geometry
    chunked: bool = False


@dataclass(frozen=True)
class Experiment:
    """`name` is a key of NEEDS, `need` says it for this failure, and `change` is what was done to take it away."""

    name: str
    need: str
    change: str
    failure: Literal["gone", "stays", "untested"]


# None if nothing can be told: the time is up, the engine does not start or a request fails.
Rerun = Callable[[Setup, Edit], Outcome | None]


def kernel_block_tokens(geometry: Geometry) -> int:
    group = geometry.attention
    return (group and (group.kernel_block_tokens or group.block_tokens)) or USUAL_BLOCK_TOKENS


def _took_effect(change: Change | None, outcome: Outcome) -> bool:
    """An engine may overrule a flag, as it does the block size of a hybrid model."""
    if change is None:
        return True
    geometry = outcome.geometry
    facts = geometry_facts(geometry)
    effects = {
        Feature.PADDING: not facts["padding"],
        Feature.SPLIT: not facts["split"],
        Feature.WINDOW: geometry.lacks_window,
        Feature.NARROW_WINDOW: geometry.window_tokens == change.size,
        Feature.CHUNKS: not outcome.chunked,
        Feature.PREFIX_CACHING: geometry.prefix_caching is False,
        Feature.WIDE_BATCHES: geometry.max_requests == change.size,
    }
    return effects[change.without]


class _Experimenter:
    def __init__(self, profile: Profile, rerun: Rerun, say: Callable[[str], None]) -> None:
        self.profile = profile
        self.geometry = profile.geometry
        self.rerun = rerun
        self.say = say
        self.experiments: list[Experiment] = []

    def is_needed(self, name: str) -> bool:
        return any(each.name == name and each.failure == "gone" for each in self.experiments)

    def run(self, name: str, change: str, setup: Setup, edit: Edit = Edit.NONE, need: str = "") -> None:
        self.say(f"Trying it {change}")
        outcome = self.rerun(setup, edit)
        experiment = Experiment(name, need or NEEDS[name], change, "untested")
        if outcome and _took_effect(setup.change, outcome):
            experiment = replace(experiment, failure="stays" if outcome.fails else "gone")
        self.experiments.append(experiment)

    def without(self, feature: Feature, size: int = 0) -> Setup:
        return replace(self.profile.setup, change=Change(feature, size))

    def in_one_chunk(self, tokens: int) -> Setup:
        return self.without(Feature.CHUNKS, max(tokens, self.geometry.chunk_tokens or 0))

    def pages(self) -> None:
        facts = geometry_facts(self.geometry)
        if facts["padding"]:
            self.run("padding", "without padding", self.without(Feature.PADDING))
        if facts["split"]:
            tokens = kernel_block_tokens(self.geometry)
            setup = self.without(Feature.SPLIT, tokens)
            if setup.pool:
                blocks = setup.pool.blocks * (self.geometry.block_tokens or tokens) // tokens
                setup = replace(setup, pool=replace(setup.pool, blocks=blocks))
            self.run("split", f"with blocks of {tokens}", setup)

    def window(self) -> None:
        window = self.geometry.window_tokens
        if not window:
            return
        self.run("window", "without the window", self.without(Feature.WINDOW))
        longest = self.profile.longest_sequence
        if self.is_needed("window") and longest > window:
            self.run("beyond window", f"with a window of {longest}", self.without(Feature.NARROW_WINDOW, longest))

    def chunks(self) -> None:
        profile = self.profile
        if not profile.chunked:
            return
        is_long = max(profile.prompt_tokens) > (self.geometry.chunk_tokens or 0)
        need = "" if is_long else "a prompt that is prefilled in several chunks"
        setup = self.in_one_chunk(sum(profile.prompt_tokens) + len(profile.prompt_tokens))
        self.run("long prompt", "with every prompt in one chunk", setup, need=need)

    def pool(self) -> None:
        profile = self.profile
        blocks = self.geometry.blocks
        longest = self.geometry.max_model_tokens
        if not (blocks and longest and (profile.setup.pool or profile.half_of_pool)):
            return

        def with_blocks(count: int) -> Setup:
            return replace(profile.setup, pool=SmallPool(longest, count))

        larger = blocks * (SMALL_POOL_GROWTH if profile.setup.pool else POOL_GROWTH)
        name = "recycled" if profile.recycled else "high ids"
        need = "" if profile.recycled else "block ids at the top of the pool"
        self.run(name, f"with {larger:,} blocks in place of {blocks:,}", with_blocks(larger), need=need)
        fills_it_in_turn = len(profile.prompt_tokens) > 1 and not profile.together
        if fills_it_in_turn and not profile.setup.pool and not self.is_needed(name):
            self.run("high ids", f"with {blocks // 2:,} blocks in place of {blocks:,}", with_blocks(blocks // 2))

    @property
    def needs_pool(self) -> bool:
        return self.is_needed("recycled") or self.is_needed("high ids")

    def scheduling(self) -> None:
        profile = self.profile
        if len(profile.prompt_tokens) > 1 and not self.needs_pool:
            self.run("company", "with the wrong request alone", profile.setup, Edit.ALONE)
        if profile.together:
            self.run("same batch", "with one request a batch", self.without(Feature.WIDE_BATCHES, 1))
        if self.is_needed("same batch") and (width := profile.narrowest_batch - 1) > 1:
            setup = self.without(Feature.WIDE_BATCHES, width)
            self.run("wide batch", f"with {width} requests a batch", setup, need=f"a batch of over {width} requests")
        if profile.preempted:
            self.run("preemption", "without the preemption", profile.setup, Edit.NO_PREEMPTION)
        if profile.cache_hit:
            self.run("cache hit", "without prefix caching", self.without(Feature.PREFIX_CACHING))

    def context(self) -> None:
        tokens = self.profile.right_up_to
        block = kernel_block_tokens(self.geometry)
        if tokens < block:
            return
        edges = {"beyond window": self.geometry.window_tokens, "long prompt": self.geometry.chunk_tokens}
        if any(self.is_needed(name) and tokens < (edge or 0) + 2 * block for name, edge in edges.items()):
            return  # That need says it already.
        name = "second block" if tokens < 2 * block else "long context"
        need = NEEDS[name] if tokens == block else f"a context over {tokens:,} tokens"
        self.run(name, f"with a context of up to {tokens:,}", self.profile.setup, Edit.SHORTER, need)

    def phase(self) -> None:
        profile = self.profile
        if profile.only_phase == "prefill":
            self.run("in prefill", "with that position decoded", profile.setup, Edit.OTHER_PHASE)
        elif profile.only_phase == "decode" and not self.is_needed("long prompt"):
            setup = self.in_one_chunk(profile.longest_sequence + 1)  # A last chunk of one token would be a decode.
            self.run("in decode", "with that position prefilled", setup, Edit.OTHER_PHASE)


def run_experiments(profile: Profile, rerun: Rerun, say: Callable[[str], None]) -> tuple[Experiment, ...]:
    """Takes away each thing that the failure has, one at a time."""
    experimenter = _Experimenter(profile, rerun, say)
    experimenter.pages()
    experimenter.window()
    experimenter.chunks()
    experimenter.pool()
    experimenter.scheduling()
    if len(profile.prompt_tokens) == 1 and not (profile.preempted or experimenter.needs_pool):
        experimenter.context()
        experimenter.phase()
    return tuple(experimenter.experiments)


def needed(experiments: tuple[Experiment, ...]) -> set[str]:
    return {experiment.name for experiment in experiments if experiment.failure == "gone"}


def needs_in_words(experiments: tuple[Experiment, ...]) -> tuple[str, ...]:
    """A phase is said in one breath with its context: "a context over 256 tokens, in decode"."""
    phrases = {experiment.name: experiment.need for experiment in experiments if experiment.failure == "gone"}
    for phase in ("in decode", "in prefill"):
        if phase in phrases and "long context" in phrases:
            del phrases[phase]
            phrases["long context"] += f", {phase}"
    return tuple(phrases.values())
