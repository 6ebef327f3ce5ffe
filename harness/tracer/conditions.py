"""Names the conditions under which a step can be computed, and says which of them a pass needs.

The workload is steered by these, and by no known fault.
"""

from collections.abc import Mapping
from itertools import chain, combinations, pairwise, product

from harness.core.trace import Options, Round
from harness.kinds.sparse_mla import PAST_THE_TOP_K
from harness.tracer.limits import OPTIONS, Limits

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
ONE_TOKEN_PROMPT = "answer to a prompt of one token"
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
POOL_FILLED = "step after the pool was filled"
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
ACCEPTED = "accepted drafts"
ALL_ACCEPTED = "all drafts accepted"
SOME_ACCEPTED = "some drafts accepted"
ALL_REJECTED = "all drafts rejected"
DRAFTS_ACROSS_BLOCKS = "drafts across the end of a block"
DRAFTS_AFTER_ACCEPTED = "drafts after accepted ones"
PLAIN_AFTER_ACCEPTED = "step without drafts after accepted ones"
DRAFT_CHECKED = "draft held against the oracle"
FIRST_DRAFT = "first draft of a step"
LATER_DRAFT = "later draft of a step"
DRAFT_OVER_PARTS = "draft after a prefill in chunks or a cache hit"
MISCOUNTED = "drafts accepted or rejected against the answer"
OF_A_DRAFT_MODEL = (DRAFT_CHECKED, DRAFT_OVER_PARTS)
OF_SPECULATION = (
    DRAFTS,
    ACCEPTED,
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

LOADED_WINDOW = "loaded blocks of a context beyond the window"
AFTER_CANCELLED_LOAD = "step after a request was cancelled in transit"
RECOMPUTED = "prompt computed again after a failed load"
OF_A_PAIR = (AFTER_CANCELLED_LOAD, RECOMPUTED)

FULL_GRAPH = "full graph"
PIECEWISE_GRAPH = "piecewise graph"
PADDED = "batch padded to a graph's size"
SHRINKING_IN_GRAPH = "shrinking batch in a graph"
EAGER = "step that falls back to eager"

NOBODY_ASKS = "round in which nobody asks for logprobs"
NOBODY_GREEDY = "round in which nobody is greedy"
GREEDY_AND_SAMPLED = "greedy and sampled requests in one round"
AFTER_IDLING = "round after an idle engine"
OUT_OF_BLOCKS = "round that ran out of blocks"
PAUSED = "round with a pause"
SLEPT = "round with a sleep"

MUST_MISS = (SALTED, OTHER_ADAPTER, SWAPPED)

# These hold whatever the scheduler does, so they are known of any server.
KNOWN_TO_THE_CLIENT = (
    *(DECODE, *CONTEXTS, BEYOND_WINDOW, ONE_TOKEN, ONE_TOKEN_PROMPT),
    *(LONGEST, INSIDE_CHUNK, POOL_FILLED),
)

IMPOSSIBLE_PAIRS = (
    ("batch of 1", MIXED),
    ("batch of 1", SHARED),
    (FIRST_CHUNK, SHARED),
    (FIRST_CHUNK, "context over 1024"),
    (FIRST_CHUNK, "context of 257-1024"),
    *(("context of 1-16", other) for other in (AFTER_HIT, SHARED, BEYOND_WINDOW)),
)

# A pass needs a context of this share of the stated length, and of this many tokens on another's server.
CONTEXT_SHARE = 0.9
MIN_CONTEXT_TOKENS = 60
NIXL = "NixlConnector"


def band(bands: dict[str, int], value: int) -> str:
    return next(name for name, largest in bands.items() if value <= largest)


def holding(conditions: Mapping[str, object]) -> list[str]:
    """Returns the conditions whose values are true."""
    return [condition for condition, holds in conditions.items() if holds]


def of_option(name: str) -> str:
    words = {"no_logprobs": "no logprobs", "logprobs": "few logprobs", "stream": "no stream", "text": "a text prompt"}
    return f"request with {words.get(name, name)}"


def of_options(options: Options) -> list[str]:
    return list(map(of_option, options.changed()))


def of_round(drawn: Round) -> list[str]:
    """Lists the conditions that a round meets, whatever the scheduler does with it."""
    sampled = {bool(request.options.temperature) for request in drawn.requests}
    holds = {
        NOBODY_ASKS: not any(request.options.asks_for_logprobs for request in drawn.requests),
        NOBODY_GREEDY: sampled == {True},
        GREEDY_AND_SAMPLED: len(sampled) > 1,
        AFTER_IDLING: drawn.idle_s,
    }
    return holding(holds)


def of_clients(limits: Limits) -> list[str]:
    """Lists the conditions of requests' options and of the engine's states. They are known of any server."""
    conditions = [*map(of_option, OPTIONS), NOBODY_ASKS, NOBODY_GREEDY, GREEDY_AND_SAMPLED, AFTER_IDLING, OUT_OF_BLOCKS]
    return conditions + [PAUSED, SLEPT] * limits.is_ours


def graph_of(tokens: int) -> str:
    return f"graph of size {tokens}"


def least_context(limits: Limits) -> int:
    tokens = int(CONTEXT_SHARE * (limits.stated_tokens or 0))
    if limits.is_ours:
        return tokens
    return max(tokens, MIN_CONTEXT_TOKENS)


def long_context(limits: Limits) -> str:
    return f"context of {least_context(limits):,} tokens or more"


def graph_size_ranges(limits: Limits) -> list[range]:
    """Lists, for each captured graph that a step can reach, the counts of tokens that are padded to it."""
    most_tokens = limits.widest
    if limits.graphs_of_prefills:
        most_tokens = limits.chunk_tokens or limits.max_tokens
    ranges = []
    for below, size in pairwise((0, *limits.graph_sizes)):
        if below < most_tokens and (limits.graphs_of_prefills or size <= limits.max_requests):
            ranges.append(range(below + 1, size + 1))
    return ranges


def of_graphs(limits: Limits) -> list[str]:
    if limits.graphs == "off":
        return []
    ranges = graph_size_ranges(limits)
    outgrows_graphs = (limits.chunk_tokens or 0) > max(limits.graph_sizes, default=0)
    conditions = holding(
        {
            FULL_GRAPH: limits.graphs != "piecewise",
            PIECEWISE_GRAPH: limits.graphs in ("piecewise", "full_and_piecewise"),
            PADDED: any(len(counts) > 1 for counts in ranges),
            SHRINKING_IN_GRAPH: limits.widest > 1,
            EAGER: outgrows_graphs or not limits.graphs_of_prefills,
        }
    )
    return conditions + [graph_of(counts[-1]) for counts in ranges]


def required(limits: Limits) -> list[str]:
    """Lists the conditions that the server's settings call for. Without each of them there is no pass."""
    longest = limits.max_tokens - 2
    passes_window = limits.window and limits.window < longest - 1
    can_hit = limits.is_ours and limits.caches_prefixes and 2 * limits.block < longest
    needed = holding(
        {
            DECODE: True,
            long_context(limits): True,
            BEYOND_WINDOW: passes_window,
            PAST_THE_TOP_K: PAST_THE_TOP_K in limits.of_layers,
            PREEMPTED: limits.can_preempt,
            POOL_FILLED: limits.pool_tokens and limits.caches_prefixes,
            RECYCLED: limits.is_ours,
            AFTER_HIT: can_hit,
            LATER_CHUNK: limits.chunk_tokens and limits.chunk_tokens < longest,
            DRAFTS: limits.draft_tokens,
            ACCEPTED: limits.draft_tokens,
            ALL_REJECTED: limits.draft_tokens,
            DRAFT_CHECKED: limits.draft_model,
            ADAPTER: limits.adapters,
            ADAPTER_HIT: limits.adapters and can_hit,
            LOADED: limits.connector,
            LOADED_AFTER_HIT: limits.pair and can_hit,
            LOADED_WINDOW: limits.pair and passes_window,
            # Only of this connector is it known that its loads can be held back and made to fail.
            AFTER_CANCELLED_LOAD: limits.pair and limits.connector == NIXL,
            RECOMPUTED: limits.can_lose_loads and limits.connector == NIXL,
        }
    )
    if limits.draft_tokens:  # Drafts decide how many tokens a step has, so no size can be aimed at.
        return needed + [each for each in of_graphs(limits) if each in (FULL_GRAPH, PIECEWISE_GRAPH)]
    return needed + of_graphs(limits)


def _reachable(bands: dict[str, int], largest: int) -> list[str]:
    names = list(bands)
    return names[: names.index(band(bands, largest)) + 1]


def _dimensions(limits: Limits) -> list[list[str]]:
    """Lists the conditions that are counted in pairs. Those of one dimension exclude each other."""
    dimensions = [
        list(WORK),
        _reachable(WIDTHS, limits.max_requests),
        _reachable(CONTEXTS, limits.max_tokens - 1),
        [BLOCK_END, BLOCK_START],
        [MIXED],
        [RECYCLED],
        [HIGH_IDS],
        [SHARED],
        [PREEMPTED],
    ]
    if limits.window:
        dimensions.append([BEYOND_WINDOW])
    return dimensions


def all_conditions(limits: Limits) -> list[str]:
    conditions = list(chain(*_dimensions(limits)))
    conditions += [ONE_TOKEN, ONE_TOKEN_PROMPT, LONGEST, WIDEST, GROWING, SHRINKING, SEVERAL_PREFILLS, ONE_PREFIX]
    conditions += [ONE_TOKEN_CHUNK, FULL_CHUNK, UNALIGNED_CHUNK, INSIDE_CHUNK]
    conditions += [POOL_FILLED, LAST_BLOCK, AFTER_CANCEL, EVICTED, INTERRUPTED, *REUSES, *limits.of_layers]
    if limits.draft_tokens:
        conditions += OF_SPECULATION
    if limits.draft_model:
        conditions += OF_A_DRAFT_MODEL
    if limits.adapters:
        conditions += OF_ADAPTERS
    if limits.connector:
        conditions += OF_A_CONNECTOR
    if limits.pair:
        conditions += OF_A_PAIR
    return list(dict.fromkeys(conditions + of_graphs(limits) + of_clients(limits)))


def all_pairs(limits: Limits) -> set[frozenset[str]]:
    pairs: set[frozenset[str]] = set()
    for one, other in combinations(_dimensions(limits), 2):
        pairs.update(map(frozenset, product(one, other)))
    impossible = set(map(frozenset, IMPOSSIBLE_PAIRS))
    for context in _reachable(CONTEXTS, limits.chunk_tokens or 1):  # A first chunk reaches these.
        impossible.discard(frozenset((FIRST_CHUNK, context)))
    return pairs - impossible
