"""Makes the rounds that every server gets: the extremes of length, width, reuse and the pool.

A scenario is a generator of rounds. Each round is answered before the next is drawn.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from harness.core.trace import Round, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.draws import Draws, Recipe, Tokens

EVERY_WIDTH_UP_TO = 40
MAX_ANSWER_SCORES = 600_000_000  # That the oracle computes for the answer to the longest prompt.
MIN_LONG_ANSWER_STEPS = 64
LADDER_ROUNDS = 3
SHORT_PROMPT_TOKENS = 256
WIDEST_BATCH_CONTEXT = 2048
COMMON_PREFIX_TOKENS = 600
COMMON_PREFIX_WIDTH = 16
CHUNKS_IN_AN_ABANDONED_PROMPT = 5
MAX_ABANDONED_PROMPTS = 8
USUAL_CHUNK_TOKENS = 2048

FILL_WIDTH = 8
# In a larger pool, a few prompts come again under new salts, so that their answers are computed once.
MAX_DISTINCT_FILL_TOKENS = 100_000
REPEATED_PROMPTS = 7
REPEATED_FILL_WIDTH = 32
ROUNDS_AT_ONE_LENGTH = 32


def long_answer(draws: Draws) -> Iterator[Round]:
    """Decodes from one token, alone at first. A batch joins and leaves one a step, and then single ones."""
    rng = draws.rng
    steps = draws.steps
    alone = 2 * steps
    width = min(draws.limits.widest, EVERY_WIDTH_UP_TO, 4 * steps)
    lead = draws.request(draws.tokens(1), draws.effort.long_decode_steps, evicts=True)
    requests = [lead]
    for length in rng.sample(range(steps // 2, steps // 2 + width - 1), width - 1):
        requests.append(draws.request(draws.prompt(24), length, echo=rng.random() < 0.5, after_tokens=alone))
    for joins in range(alone + steps + width, lead.max_tokens - steps, 2 * steps):
        prompt = draws.prompt(rng.choice((48, 48, 400)))
        requests.append(draws.request(prompt, steps, echo=rng.random() < 0.7, after_tokens=joins))
    yield Round(tuple(requests))


def longest_context(draws: Draws) -> Iterator[Round]:
    """Checks every prefill position up to the longest context, and then builds batches on its blocks."""
    limits = draws.limits
    longest = min(limits.max_tokens, limits.pool_tokens or limits.max_tokens)
    steps = min(4 * draws.steps + longest // 64, longest // 2, 400)  # Enough to look at every token.
    scores_a_step = longest * sum(mixer.heads for mixer in draws.tracer.mixers)
    steps = min(steps, max(MAX_ANSWER_SCORES // scores_a_step, MIN_LONG_ANSWER_STEPS))
    request = draws.echoed(draws.request(draws.tokens(longest - steps), steps))
    yield Round((request,))
    yield from _ladder(draws, request.prompt)
    yield _on_one_prefix(draws, request.prompt)
    yield _widest(draws, request.prompt)


def _ladder(draws: Draws, cached: Tokens) -> Iterator[Round]:
    """Decodes across the round lengths at which kernels change tiles or split a sequence."""
    lengths = {2**power for power in range(5, len(cached).bit_length())}
    if draws.limits.caches_prefixes:
        rung = max(2 ** (len(cached).bit_length() - 4), 32)
        lengths.update(range(rung, len(cached), rung))
    requests = [draws.request(cached[: length - 3], 6, reuse=c.SHARED) for length in sorted(lengths)]
    for first in range(min(LADDER_ROUNDS, len(requests))):
        yield Round(tuple(requests[first::LADDER_ROUNDS]))


def _on_one_prefix(draws: Draws, cached: Tokens) -> Round:
    """Begins every request of a batch with the same blocks, which a kernel may then read just once."""
    limits = draws.limits
    prefix = cached[: min(COMMON_PREFIX_TOKENS, len(cached) - limits.block)] or cached
    width = 2
    if limits.caches_prefixes:
        width = min(limits.widest, COMMON_PREFIX_WIDTH)
    return Round(tuple(draws.reusing(c.SHARED, prefix, (), draws.steps + 2) for _ in range(width)))


def _widest(draws: Draws, cached: Tokens) -> Round:
    """Fills a batch, with a few more requests that wait for those that end early.

    The earlier a request is sent, the longer its answer, so that it lasts until the last one is admitted.
    Late prompts have one new token, which is all that a full batch may have room for.
    Some prompts begin with cached blocks, so that long contexts are in the batch too.
    """
    rng = draws.rng
    limits = draws.limits
    width = limits.widest + max(limits.widest // 16, 2)
    cached_blocks = min(len(cached), WIDEST_BATCH_CONTEXT) // limits.block
    requests = []
    for sent in range(1, width + 1):
        steps = 4 + round(draws.steps * 0.4 * math.log(width / sent)) + rng.randint(0, 1)
        new_tokens = 1
        if sent < width / 2:
            new_tokens = rng.choice((1, 2, 3, rng.randint(4, 15)))
        prompt = draws.tokens(new_tokens)
        reuse = None
        if limits.caches_prefixes and cached_blocks and rng.random() < min(0.3, 8 / limits.block):
            blocks = math.ceil(cached_blocks * rng.random() ** 4)
            prompt = cached[: blocks * limits.block] + prompt
            reuse = c.SHARED
        requests.append(draws.request(prompt, steps, reuse=reuse))
    return Round(tuple(requests), together=limits.is_ours)


def leaving_blocks_behind(draws: Draws) -> Iterator[Round]:
    """Decodes across the steps at which a window lets go of its first block, and of a later one."""
    limits = draws.limits
    if not limits.window:
        return
    requests = []
    for blocks in (1, 2):
        length = limits.window + blocks * limits.block - 4
        if length + 8 <= limits.max_tokens and (blocks == 1 or length < SHORT_PROMPT_TOKENS):
            requests.append(draws.request(draws.tokens(length), 8, evicts=True))
    if requests:
        yield Round(tuple(requests))


def chunked_prompt(draws: Draws) -> Iterator[Round]:
    yield Round((draws.request(draws.tokens((draws.limits.chunk_tokens or 0) + 1), 2),))


def every_reuse(draws: Draws) -> Iterator[Round]:
    """Shares, forks, repeats, continues, splices and salts prompts."""
    block = draws.limits.block
    requests: list[TracerRequest] = []
    for reuse in c.REUSES:
        requests += draws.round_of(Recipe(4, 3 * block, reuse)).requests
    yield Round(tuple(requests))

    # These answers end one token before the end of a block, on it, and one after.
    steps = min(draws.steps, 4)
    lengths = [max(3 * block + past - steps, 1) for past in (-1, 0, 1)]
    yield Round(tuple(draws.request(draws.tokens(length), steps) for length in lengths))

    # Each of them goes on. The blocks of one also come after another's, in place and shifted.
    requests = [draws.reusing(c.CONTINUED, prompt, answer, draws.steps) for prompt, answer in draws.earlier]
    one, _ = draws.earlier[0]
    other, _ = draws.earlier[-1]
    for prompt in (other[:block] + one[block:], other[:block] + one):
        requests.append(draws.request(prompt + draws.tokens(1), draws.steps, reuse=c.SPLICED))
    yield Round(tuple(requests))


def pool_fill(draws: Draws) -> Iterator[Round]:
    """Caches new blocks without end, with prompts so short that one wrong token in a block shows clearly."""
    limits = draws.limits
    length = max(draws.effort.fill_prompt_tokens, 2 * limits.block)
    if (limits.pool_tokens or 0) <= MAX_DISTINCT_FILL_TOKENS or not limits.takes_salts:
        steps = draws.steps // 3 + 1
        while True:
            yield Round(tuple(draws.request(_ending_a_block(draws, length, steps), steps) for _ in range(FILL_WIDTH)))
    while True:
        prompts = [_ending_a_block(draws, length, 2) for _ in range(REPEATED_PROMPTS)]
        for _ in range(ROUNDS_AT_ONE_LENGTH):
            chosen = draws.rng.choices(prompts, k=REPEATED_FILL_WIDTH)
            yield Round(tuple(draws.request(prompt, 2, salt=draws.salt()) for prompt in chosen))
        length = min(2 * length, limits.max_tokens)


def _ending_a_block(draws: Draws, longest: int, steps: int) -> Tokens:
    """Draws a prompt that ends a block with its answer, so that all of its blocks stay cached."""
    block = draws.limits.block
    most = max(min(longest, draws.limits.max_tokens - 1) // block, 1)
    blocks = draws.rng.randint((most + 1) // 2, most)
    return draws.tokens(max(blocks * block - steps + 1, 1))


def read_again(draws: Draws, cached: TracerRequest) -> Round:
    """Decodes for long over a prompt's cached blocks, while another request writes to the pool."""
    steps = 3 * draws.steps
    reader = draws.request(cached.prompt + draws.tokens(1), steps, salt=cached.salt, adapter=cached.adapter)
    return Round((reader, draws.request(draws.tokens(3), steps // 2)))


def abandoned_prefills(draws: Draws) -> Iterator[Round]:
    """Queues long prompts beside a decoding lead, and drops them half way.

    Another prompt then takes fresh blocks, and they all come again.
    """
    chunk_tokens = draws.limits.chunk_tokens or USUAL_CHUNK_TOKENS
    chunks = draws.effort.abandoned_chunks
    if not chunks:
        return
    abandon_at = chunks * 4 // 5 if draws.limits.chunk_tokens else 3  # Early, in case the chunks are larger.
    length = min(CHUNKS_IN_AN_ABANDONED_PROMPT * chunk_tokens, draws.limits.max_tokens - 2)
    count = min(math.ceil(chunks * chunk_tokens / length), MAX_ABANDONED_PROMPTS)
    queued = [draws.request(draws.tokens(length), 2, after_tokens=1) for _ in range(count)]
    lead = draws.request(draws.tokens(2), 2 * chunks)
    yield Round((lead, *(replace(request, abandon_at=abandon_at) for request in queued)))
    yield Round((draws.request(draws.tokens(min(length, 2 * chunk_tokens)), 2), *queued))


def preemption(draws: Draws) -> Iterator[Round]:
    """Cancels and preempts. A fast engine may have finished by then, so each attempt has a longer lead."""
    drawn = draws.round_of(Recipe(6, 4 * draws.limits.block, cancel=True, preempt=True))
    lead, *others = drawn.requests
    if draws.attempt:
        lead = draws.request(lead.prompt[: draws.limits.max_tokens // 4 + 1], lead.max_tokens * 4**draws.attempt)
    yield replace(drawn, requests=(lead, *others))
