"""The conditions under which a step can be computed. The workload is steered by these, and by no known fault."""

from itertools import combinations

from harness.tracer.limits import Limits

DECODE = "decode"
FIRST_CHUNK = "first prefill chunk"
LATER_CHUNK = "later prefill chunk"
AFTER_HIT = "prefill after a cache hit"
WORK = (DECODE, FIRST_CHUNK, LATER_CHUNK, AFTER_HIT)

# Each with its largest value.
WIDTHS = {"batch of 1": 1, "batch of 2-8": 8, "batch of 9-32": 32, "batch of 33-128": 128, "batch over 128": 2**30}
CONTEXTS = {"context of 1-16": 16, "context of 17-256": 256, "context of 257-1024": 1024, "context over 1024": 2**30}

BLOCK_END = "step that ends a block"
BLOCK_START = "step that starts a block"
MIXED = "prefill and decode in one batch"
BEYOND_WINDOW = "context beyond the window"
RECYCLED = "recycled blocks"
HIGH_IDS = "high block ids"
SHARED = "blocks shared by running requests"
PREEMPTED = "resumed after preemption"

ONE_TOKEN = "context of one token"
LONGEST = "longest context"
WIDEST = "widest batch"
GROWING = "growing batch"
SHRINKING = "shrinking batch"
SEVERAL_PREFILLS = "several prefills in one batch"
ONE_PREFIX = "one prefix under the whole batch"
ONE_TOKEN_CHUNK = "prefill chunk of one token"
FULL_CHUNK = "prefill chunk of the largest size"
UNALIGNED_CHUNK = "prefill chunk that starts inside a block"
INSIDE_CHUNK = "positions inside a chunk"
LAST_BLOCK = "last block of the pool"
AFTER_CANCEL = "blocks of a cancelled request"
EVICTED = "prompt that returns after its eviction"
INTERRUPTED = "prompt that returns after a cancelled prefill"

FORKED = "prefix forked inside a block"
REPEATED = "repeated prompt"
CONTINUED = "continued answer"
SPLICED = "cached block after another prefix"
SALTED = "cached prompt under another salt"
REUSES = (SHARED, FORKED, REPEATED, CONTINUED, SPLICED, SALTED)

# Each of these groups is drawn and counted only where its feature is on.
DRAFTS = "step with drafts"
ALL_ACCEPTED = "all drafts accepted"
SOME_ACCEPTED = "some drafts accepted"
ALL_REJECTED = "all drafts rejected"
DRAFTS_ACROSS_BLOCKS = "drafts across the end of a block"
DRAFTS_AFTER_ACCEPTED = "drafts after accepted ones"
PLAIN_AFTER_ACCEPTED = "step without drafts after accepted ones"
OF_SPECULATION = (
    DRAFTS,
    ALL_ACCEPTED,
    SOME_ACCEPTED,
    ALL_REJECTED,
    DRAFTS_ACROSS_BLOCKS,
    DRAFTS_AFTER_ACCEPTED,
    PLAIN_AFTER_ACCEPTED,
)

ADAPTER = "step under an adapter"
ADAPTER_HIT = "cache hit under an adapter"
SEVERAL_ADAPTERS = "several adapters in one batch"
ADAPTER_AND_BASE = "adapter and base model in one batch"
OTHER_ADAPTER = "cached prompt under another adapter"
SWAPPED = "cached prompt after its adapter was swapped"
OF_ADAPTERS = (ADAPTER, ADAPTER_HIT, SEVERAL_ADAPTERS, ADAPTER_AND_BASE, OTHER_ADAPTER, SWAPPED)

LOADED = "blocks loaded by a connector"
LOADED_AFTER_HIT = "loaded blocks after cached ones"
OF_A_CONNECTOR = (LOADED, LOADED_AFTER_HIT)

MUST_MISS = (SALTED, OTHER_ADAPTER, SWAPPED)

# These hold whatever the scheduler does, so they are known of any server.
KNOWN_TO_THE_CLIENT = (DECODE, *CONTEXTS, BEYOND_WINDOW, ONE_TOKEN, LONGEST, INSIDE_CHUNK)

IMPOSSIBLE_PAIRS = (
    ("batch of 1", MIXED),
    ("batch of 1", SHARED),
    (FIRST_CHUNK, SHARED),
    (FIRST_CHUNK, "context over 1024"),
    (FIRST_CHUNK, "context of 257-1024"),
    *(("context of 1-16", other) for other in (AFTER_HIT, SHARED, BEYOND_WINDOW)),
)


def band(bands: dict[str, int], value: int) -> str:
    return next(name for name, largest in bands.items() if value <= largest)


def _reachable(bands: dict[str, int], largest: int) -> list[str]:
    names = list(bands)
    return names[: names.index(band(bands, largest)) + 1]


def _dimensions(limits: Limits) -> list[list[str]]:
    """The conditions that are counted in pairs. Those of one dimension exclude each other."""
    flags = [MIXED, RECYCLED, HIGH_IDS, SHARED, PREEMPTED]
    if limits.window:
        flags.append(BEYOND_WINDOW)
    exclusive = [list(WORK), _reachable(WIDTHS, limits.max_requests), _reachable(CONTEXTS, limits.max_tokens - 1)]
    return [*exclusive, [BLOCK_END, BLOCK_START], *([flag] for flag in flags)]


def all_conditions(limits: Limits) -> list[str]:
    paired = [condition for dimension in _dimensions(limits) for condition in dimension]
    batches = [WIDEST, GROWING, SHRINKING, SEVERAL_PREFILLS, ONE_PREFIX]
    chunks = [ONE_TOKEN_CHUNK, FULL_CHUNK, UNALIGNED_CHUNK, INSIDE_CHUNK]
    of_pool = [LAST_BLOCK, AFTER_CANCEL, EVICTED, INTERRUPTED]
    return list(dict.fromkeys([*paired, ONE_TOKEN, LONGEST, *batches, *chunks, *of_pool, *REUSES]))


def all_pairs(limits: Limits) -> set[frozenset[str]]:
    pairs = set()
    for one, other in combinations(_dimensions(limits), 2):
        pairs |= {frozenset((first, second)) for first in one for second in other}
    reached_at_once = {frozenset((FIRST_CHUNK, name)) for name in _reachable(CONTEXTS, limits.chunk_tokens or 1)}
    return pairs - (set(map(frozenset, IMPOSSIBLE_PAIRS)) - reached_at_once)
