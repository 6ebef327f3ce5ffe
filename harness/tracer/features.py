"""Makes the rounds that a feature needs: drafts, adapters, connectors, cascades and graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer import conditions as c
from harness.tracer.draws import Draws, Recipe, Tokens

PROMPT_TOKENS = 200  # Long enough that planting a few tokens seldom moves the answer.
PLANTED_IN_A_ROUND = 3
RUN_TOKENS = 512
RUNS = 3
CUT_PROMPT_TOKENS = 12
STEPS_AFTER_A_CUT = 24
MAX_RIGHT_TOKENS = 12
MAX_ORACLE_STEPS = 100
ADAPTER_NAMES = ("a", "b", "c")
ADAPTER_VERSIONS = 3
# FLASH_ATTN cascades once at least 8 requests, and all that run, share 256 tokens.
CASCADE_PREFIX_TOKENS = 400
CASCADE_WIDTH = 24
CANCELLED_IN_TRANSIT = 4
MAX_STAIRCASE_PROMPT_TOKENS = 8
BOTH_WIDTHS_UP_TO = 32  # A larger graph is either filled or padded, since wide steps are dear to check.


def _new_request(draws: Draws, tokens: int = PROMPT_TOKENS, adapter: str | None = None) -> TracerRequest:
    """Draws a request with whole blocks to be cached, where the longest context allows it."""
    room = draws.limits.max_tokens - 2 * draws.steps
    prompt = draws.prompt(min(max(tokens, 4 * draws.limits.block), room))
    return draws.request(prompt, draws.steps, adapter=adapter)


def _from_earlier(draws: Draws, reuses: Sequence[str]) -> Round:
    requests = []
    for prompt, answer in draws.earlier:
        for reuse in reuses:
            requests.append(draws.reusing(reuse, prompt, answer, draws.steps))
    return Round(tuple(requests))


def varied(draws: Draws, drawn: Round) -> Round:
    """Mixes the server's features into a round that was drawn without them."""
    rng = draws.rng
    limits = draws.limits
    requests = list(drawn.requests)
    if limits.adapters:  # Most requests get one adapter, so that they still share their blocks.
        choices = [None, *_adapters(draws)]
        usual = rng.choice(choices)
        for index, request in enumerate(requests):
            requests[index] = replace(request, adapter=usual if rng.random() < 0.7 else rng.choice(choices))
    if limits.draft_tokens and not limits.draft_model:
        unshared = [index for index, request in enumerate(requests) if not request.reuse]
        if len(unshared) < len(requests):  # The others begin as the lead does.
            unshared = unshared[1:]
        for index in unshared[:PLANTED_IN_A_ROUND]:
            requests[index] = with_drafts(draws, requests[index], rng.randint(1, limits.draft_tokens + 3))
    resets = bool(limits.connector) and rng.random() < 0.3
    return replace(drawn, requests=tuple(requests), reset_before=resets)


def long_runs(draws: Draws) -> Iterator[Round]:
    """Puts a run of one token between a few others. The run's small attention weights add up, if fp8 keeps them."""
    length = min(draws.limits.max_tokens - 2, RUN_TOKENS)
    for _ in range(RUNS):
        prompt = draws.tokens(length // 8) + draws.tokens(1) * (length * 3 // 4) + draws.tokens(length // 8)
        yield Round((draws.request(prompt, 2, echo=True),))


def partial_hits(draws: Draws) -> Iterator[Round]:
    """Has hits end inside a block, which is then copied: for several requests at once, and again for later ones."""
    limits = draws.limits
    unit = limits.match_tokens or limits.block
    requests = []
    for blocks in (0, 1):
        length = blocks * limits.block + unit * draws.rng.randint(1, max(limits.block // unit - 1, 1))
        requests.append(draws.request(draws.tokens(length + draws.rng.choice((0, 1, 3))), 2))
    yield Round(tuple(requests))
    for reuses in ((c.CONTINUED, c.CONTINUED, c.REPEATED), (c.CONTINUED,)):
        sharing = []
        for request in requests:
            sharing += [draws.reusing(reuse, request.prompt, draws.tokens(2), draws.steps) for reuse in reuses]
        yield Round(tuple(sharing))
    yield _from_earlier(draws, [c.CONTINUED])


# Speculation


def drafts(draws: Draws) -> Iterator[Round]:
    """Has none, some and all of a step's drafts accepted, alone and in a batch. Half of them end a block."""
    count = draws.limits.draft_tokens
    block = draws.limits.block
    yield Round((with_drafts(draws, _new_request(draws), count + 1),))
    requests = []
    for index, right in enumerate(2 * (1, 2, count, count + 1, count + 3)):
        request = _new_request(draws)
        if index % 2 and len(request.prompt) > block > 2:
            length = len(request.prompt) // block * block - draws.rng.randint(1, 2)
            request = replace(request, prompt=request.prompt[:length])
        requests.append(replace(with_drafts(draws, request, right), after_tokens=draws.rng.randint(0, 2)))
    yield Round(tuple(requests))
    yield _from_earlier(draws, [c.CONTINUED])  # These read blocks in which rejected drafts were written over.


def drafts_after_a_cut(draws: Draws) -> Iterator[Round]:
    """Fills a step so that a short prompt is cut in two. The draft's slot at the cut then weighs much in its answer."""
    limits = draws.limits
    room = (limits.chunk_tokens or 0) - CUT_PROMPT_TOKENS // 2
    fillers = -(-room // (limits.max_tokens - 1))
    if not 0 < fillers < limits.widest or room > (limits.pool_tokens or 0) * 3 // 4:
        return
    requests = []
    for index in range(fillers):
        requests.append(draws.request(draws.tokens((room + index) // fillers), 1))
    requests.append(draws.request(draws.tokens(CUT_PROMPT_TOKENS), STEPS_AFTER_A_CUT))
    yield Round(tuple(requests), together=True)


def with_drafts(draws: Draws, request: TracerRequest, right: int) -> TracerRequest:
    """Begins the prompt with its own last tokens and `right` tokens of its answer, which n-grams then draft.

    An answer's first token is never drafted, so with one right token the first drafts are all rejected.
    What is planted moves the answer, so it is planted again until that settles. If it never does, fewer are right.
    """
    right = min(right, MAX_RIGHT_TOKENS)
    prompt = request.prompt
    if draws.limits.draft_model or len(prompt) < 2 * draws.limits.lookup_tokens + right:
        return request
    tail = draws.limits.lookup_tokens - 1
    tokens = [*prompt[len(prompt) - tail :], *prompt[tail:]]
    for attempt in range(1, MAX_ORACLE_STEPS // right + 2):
        before = list(tokens)
        answer: list[int] = []
        for place in range(tail, tail + right):
            answer += draws.greedy_answer(replace(request, prompt=(*tokens, *answer)), 1)
            tokens[place] = answer[-1]
        if tokens == before:
            break
        if attempt % 3 == 0:  # It may be going round in a circle.
            tokens[draws.rng.randrange(tail + right, len(tokens) - tail)] = draws.rng.randrange(VOCABULARY_SIZE)
    steps = min(max(request.max_tokens, right + 3), draws.limits.max_tokens - len(tokens))
    return replace(request, prompt=tuple(tokens), max_tokens=steps)


# LoRA


def _adapters(draws: Draws) -> list[str]:
    return [f"{name}.{draws.adapter_versions.get(name, 0)}" for name in ADAPTER_NAMES]


def adapters(draws: Draws) -> Iterator[Round]:
    """Caches prompts under an adapter, swaps its weights, and mixes adapters with the base model."""
    chosen = draws.rng.randrange(len(ADAPTER_NAMES))
    adapter = _adapters(draws)[chosen]
    lead = _new_request(draws, adapter=adapter)
    sharing = replace(draws.reusing(c.SHARED, lead.prompt, (), draws.steps), adapter=adapter, after_tokens=1)
    cached = (lead, sharing, _new_request(draws, adapter=adapter))
    yield Round(cached)

    name = ADAPTER_NAMES[chosen]
    draws.adapter_versions[name] = (draws.adapter_versions.get(name, 0) + 1) % ADAPTER_VERSIONS
    swapped = _adapters(draws)[chosen]
    yield Round(tuple(replace(request, reuse=c.SWAPPED, adapter=swapped, after_tokens=0) for request in cached))

    # One prompt comes under the base model and under every adapter, which may be more than fit one batch.
    first, *others = draws.rng.sample([None, *_adapters(draws)], len(ADAPTER_NAMES) + 1)
    prompt = _new_request(draws).prompt
    requests = [draws.request(prompt, 2 * draws.steps, adapter=first)]
    for other in others:
        requests.append(draws.request(prompt, draws.steps, adapter=other, reuse=c.OTHER_ADAPTER, after_tokens=1))
    yield Round(tuple(requests))


# Connectors


def loads(draws: Draws) -> Iterator[Round]:
    """Empties the engine's own cache, so that only the connector has the prompts that come again."""
    limits = draws.limits
    yield draws.round_of(Recipe(3, min(max(PROMPT_TOKENS, 6 * limits.block), limits.max_tokens)))
    reuse = draws.rng.choice((c.REPEATED, c.FORKED, c.CONTINUED, c.SHARED))
    yield replace(_from_earlier(draws, [reuse, c.SALTED]), reset_before=True)

    # The first half of a prompt comes back to the engine's own cache, and then the whole is asked for.
    prompt, _ = draws.earlier[0]
    half = draws.request(prompt[: max(len(prompt) // 2, limits.block) + 1], draws.steps, reuse=c.SHARED)
    whole = draws.request(prompt, draws.steps, reuse=c.SHARED, after_tokens=1)
    yield Round((half, whole), reset_before=True)


def transfers(draws: Draws) -> Iterator[Round]:
    """Transfers the longest context, cancels requests in transit, and has loads fail."""
    limits = draws.limits
    yield Round((draws.request(draws.tokens(limits.max_tokens - 2), 2),))

    # The lead keeps the decode server busy. The cancelled prompts come again, and must not hit what never arrived.
    lead = draws.request(draws.tokens(3), 2 * draws.steps)
    cancelled = [_new_request(draws) for _ in range(CANCELLED_IN_TRANSIT)]
    yield Round((lead, *(replace(request, transit="cancel", after_tokens=1) for request in cancelled)))
    yield Round((_new_request(draws), *cancelled))

    if limits.can_lose_loads:
        lost = _new_request(draws)
        yield Round((_new_request(draws), replace(lost, transit="lose")))
        longer = draws.request(lost.prompt + draws.tokens(limits.block + 1), draws.steps, reuse=c.SHARED)
        yield Round((replace(longer, transit="lose"),))  # This one fails after a hit.
        yield _from_earlier(draws, [c.CONTINUED])


# Cascade attention


def cascade(draws: Draws) -> Iterator[Round]:
    lead = draws.request(_new_request(draws, 2 * CASCADE_PREFIX_TOKENS).prompt, 3 * draws.steps)
    requests = [lead]
    for _ in range(min(CASCADE_WIDTH, draws.limits.widest) - 1):
        sharing = draws.reusing(c.SHARED, lead.prompt, (), draws.steps)
        requests.append(replace(sharing, after_tokens=draws.rng.randint(1, draws.steps // 2 + 1)))
    yield Round(tuple(requests))


# CUDA graphs


def graphs(draws: Draws) -> Iterator[Round]:
    """Replays every captured graph, full and padded, and then outgrows them all."""
    limits = draws.limits
    ranges = c.graph_size_ranges(limits)
    yield _shrinking_batch(draws, ranges)
    if limits.graphs_of_prefills:
        for counts in ranges:
            yield _prefill_step(draws, draws.rng.choice((counts[0], counts[-1])))
        yield _prefill_step(draws, max(limits.graph_sizes, default=0) + 1)


def _without_transfer(draws: Draws, prompt: Tokens, steps: int) -> TracerRequest:
    """Has the decode server of a pair compute the prompt, since loads would arrive in different steps."""
    request = draws.request(prompt, steps)
    if draws.limits.pair:
        return draws.echoed(request)
    return request


def _shrinking_batch(draws: Draws, ranges: list[range]) -> Round:
    """Starts a batch in one step, and ends its requests so that it passes through every graph."""
    limits = draws.limits
    widths: set[int] = set()
    for counts in ranges:
        full_and_padded = (min(counts[-1], limits.widest), counts[0])
        if counts[-1] <= BOTH_WIDTHS_UP_TO and counts[0] <= limits.widest:
            widths.update(full_and_padded)
        elif counts[0] <= limits.widest:
            widths.add(draws.rng.choice(full_and_padded))
    widest = max(widths, default=1)
    longest = min((limits.chunk_tokens or widest) // widest, MAX_STAIRCASE_PROMPT_TOKENS)
    requests = []
    for place in range(1, widest + 1):
        decode_steps = sum(width >= place for width in widths) * (1 + draws.attempt)
        prompt = draws.tokens(draws.rng.randint(min(2, longest), longest))
        requests.append(_without_transfer(draws, prompt, 1 + decode_steps))
    draws.rng.shuffle(requests)  # So rows leave from anywhere in the batch.
    return Round(tuple(requests), together=True)


def _prefill_step(draws: Draws, tokens: int) -> Round:
    """Has one step prefill this many tokens, in as few prompts as the longest context allows."""
    longest = draws.limits.max_tokens - 2
    requests = []
    for start in range(0, tokens, longest):
        requests.append(_without_transfer(draws, draws.tokens(min(tokens - start, longest)), 2))
    return Round(tuple(requests), together=len(requests) > 1)
