"""Rounds of requests, drawn from a seed: first the extremes, then whatever has not yet occurred."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer import conditions as c
from harness.tracer.limits import COMMON_BLOCK_TOKENS, Effort, Limits

CANDIDATES = 24
LAP_REQUESTS = 2000  # About how many it takes to fill a large pool.
LAP_WIDTH = 8
DISTINCT_LAP_TOKENS = 100_000  # Past that, a few prompts come again under new salts, and the oracle remembers them.
LAP_PROMPTS = 7
EVERY_WIDTH_UP_TO = 40
LADDER_ROUNDS = 3
WIDEST_BATCH_CONTEXT = 2048
MAX_ECHO_TOKENS = 32_768
COMMON_PREFIX_TOKENS = 600
COMMON_PREFIX_WIDTH = 16
PREEMPT_AFTER_TOKENS = 3
CHUNKS_IN_AN_ABANDONED_PROMPT = 5
MAX_ABANDONED_PROMPTS = 8

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """What a round is meant to bring about. The scheduler decides what really occurs."""

    width: int
    context: int
    reuse: str | None = None
    echo: bool = False
    staggered: bool = False
    cancel: bool = False
    preempt: bool = False


class Workload:
    def __init__(self, seed: int, limits: Limits, effort: Effort) -> None:
        self.rng = random.Random(seed)
        self.limits = limits
        self.effort = effort
        self.tries: Counter[frozenset[str]] = Counter()
        self.earlier: list[tuple[Tokens, Tokens]] = []  # The prompts and answers of the last round.
        self.salts = 0
        self.oldest: tuple[TracerRequest, ...] = ()

    def _tokens(self, count: int) -> Tokens:
        return tuple(self.rng.choices(range(VOCABULARY_SIZE), k=count))

    def _request(self, prompt: Tokens, steps: int, **options: object) -> TracerRequest:
        """Cut to what the server takes."""
        prompt = prompt[: self.limits.max_tokens - 1]
        request = TracerRequest(prompt, min(steps, self.limits.max_tokens - len(prompt)), **options)  # type: ignore[arg-type]
        return replace(request, echo=request.echo and self.limits.echoes and 1 < len(prompt) <= MAX_ECHO_TOKENS)

    def _new_salt(self) -> str:
        self.salts += 1
        return f"salt{self.salts}"

    def _near_an_edge(self, largest: int) -> int:
        """A length up to `largest`: half of the time next to the end of a block, a chunk or the window."""
        length = self.rng.randint(max(largest // 2, 1), max(largest, 1))
        limits = self.limits
        units = [*(limits.block_tokens or COMMON_BLOCK_TOKENS), limits.chunk_tokens, limits.window]
        unit = self.rng.choice([unit for unit in units if unit])
        if self.rng.random() < 0.5 and largest >= unit:
            length = max(length // unit, 1) * unit + self.rng.choice((-3, -1, 0, 0, 1, 1))
        return max(length, 1)

    def cost(self, drawn: Round) -> float:
        effort = self.effort
        cost = effort.step_cost * max(request.after_tokens + request.max_tokens for request in drawn.requests)
        for at, request in enumerate(drawn.requests):
            cached = at and request.reuse and not request.echo and self.limits.caches_prefixes
            cost += len(request.prompt) * (effort.echo_cost if request.echo else 0.1 if cached else 1)
            cost += effort.decode_cost * (request.cancel_after or request.max_tokens)
        return cost

    # The extremes

    def opening(self) -> Iterator[Round]:
        """Nothing here empties the prefix cache, so the first round's blocks are the first to be evicted."""
        self.oldest = tuple(self._request(self._tokens(blocks * self.limits.block + 1), 2) for blocks in (1, 3))
        yield Round(self.oldest)
        yield self._long_answer()
        longest = self._longest()
        yield Round((longest,))
        yield from self._ladder(longest.prompt)
        yield self._on_one_prefix(longest.prompt)
        yield self._widest(longest.prompt)
        yield self._every_reuse()
        yield self._ending_around_a_block()
        yield self._continued_and_spliced()

    def after_the_lap(self) -> Iterator[Round]:
        yield Round(tuple(replace(request, reuse=c.EVICTED) for request in self.oldest))
        if self.limits.chunk_tokens and self.effort.abandoned_chunks:
            yield from self._abandoned_prefills(self.limits.chunk_tokens)
        yield self.round_of(Recipe(6, 4 * self.limits.block, cancel=True, preempt=True))

    def _abandoned_prefills(self, chunk_tokens: int) -> Iterator[Round]:
        """Long prompts queue up beside a decoding request, which counts the steps, and are dropped half way.

        Another prompt then takes fresh blocks, and they all come again.
        """
        chunks = self.effort.abandoned_chunks
        length = min(CHUNKS_IN_AN_ABANDONED_PROMPT * chunk_tokens, self.limits.max_tokens - 2)
        count = min(math.ceil(chunks * chunk_tokens / length), MAX_ABANDONED_PROMPTS)
        queued = [self._request(self._tokens(length), 2, after_tokens=1) for _ in range(count)]
        counter = self._request(self._tokens(2), 2 * chunks)
        yield Round((counter, *(replace(request, abandon_at=chunks * 4 // 5) for request in queued)))
        yield Round((self._request(self._tokens(min(length, 2 * chunk_tokens)), 2), *queued))

    def _longest(self) -> TracerRequest:
        """Every prefill position up to the longest context, and enough decode steps there to look at every token."""
        limits = self.limits
        longest = min(limits.max_tokens, limits.pool_tokens or limits.max_tokens)
        steps = min(4 * self.effort.decode_steps + longest // 64, longest // 2, 400)
        return self._request(self._tokens(longest - steps), steps, echo=True)

    def _ladder(self, cached: Tokens) -> Iterator[Round]:
        """Decodes across the round lengths at which kernels change tiles or split a sequence."""
        lengths = {2**power for power in range(5, len(cached).bit_length())}
        if self.limits.caches_prefixes:
            rung = max(2 ** (len(cached).bit_length() - 4), 32)
            lengths.update(range(rung, len(cached), rung))
        requests = [self._request(cached[: length - 3], 6, reuse=c.SHARED) for length in sorted(lengths)]
        for first in range(LADDER_ROUNDS):
            if requests[first::LADDER_ROUNDS]:
                yield Round(tuple(requests[first::LADDER_ROUNDS]))

    def _long_answer(self) -> Round:
        """From a context of one token, and alone at first. A batch joins it and leaves one a step, then single ones."""
        steps = self.effort.decode_steps
        alone = 2 * steps
        width = min(self.limits.widest, EVERY_WIDTH_UP_TO, 4 * steps)
        lengths = self.rng.sample(range(steps // 2, steps // 2 + width - 1), width - 1)
        requests = [self._request(self._tokens(1), self.effort.long_decode_steps)]
        for length in lengths:
            prompt = self._tokens(self._near_an_edge(24))
            requests.append(self._request(prompt, length, after_tokens=alone, echo=self.rng.random() < 0.5))
        for joins in range(alone + steps + width, requests[0].max_tokens - steps, 2 * steps):
            prompt = self._tokens(self._near_an_edge(self.rng.choice((48, 48, 400))))
            requests.append(self._request(prompt, steps, after_tokens=joins, echo=self.rng.random() < 0.7))
        return Round(tuple(requests))

    def _every_reuse(self) -> Round:
        rounds = [self.round_of(Recipe(4, 3 * self.limits.block, reuse)) for reuse in c.REUSES]
        return Round(tuple(request for each in rounds for request in each.requests))

    def _on_one_prefix(self, cached: Tokens) -> Round:
        """A batch in which every request begins with the same blocks, which a kernel may then read just once."""
        prefix = cached[: min(COMMON_PREFIX_TOKENS, len(cached) - self.limits.block)]
        width = min(self.limits.widest, COMMON_PREFIX_WIDTH) if self.limits.caches_prefixes else 2
        steps = self.effort.decode_steps + 2
        return Round(tuple(self._reusing(c.SHARED, prefix or cached, (), steps) for _ in range(width)))

    def _ending_around_a_block(self) -> Round:
        """Their answers end one token before the end of a block, on it, and one after."""
        steps = min(self.effort.decode_steps, 4)
        prompts = [self._tokens(max(3 * self.limits.block + past - steps, 1)) for past in (-1, 0, 1)]
        return Round(tuple(self._request(prompt, steps) for prompt in prompts))

    def _continued_and_spliced(self) -> Round:
        """Each of the last round's sequences goes on. The blocks of one come after another's, in place and shifted."""
        block = self.limits.block
        steps = self.effort.decode_steps
        requests = [self._reusing(c.CONTINUED, prompt, answer, steps) for prompt, answer in self.earlier]
        one = self.earlier[0][0]
        other = self.earlier[-1][0]
        for prompt in (other[:block] + one[block:], other[:block] + one):
            requests.append(self._request(prompt + self._tokens(1), steps, reuse=c.SPLICED))
        return Round(tuple(requests))

    def _widest(self, cached: Tokens) -> Round:
        """The earlier a request is sent, the longer its answer, so that it lasts until the last one is admitted.

        A few more wait for those that end early. Late prompts have one new token, which is all that a full batch may
        have room for. Some prompts begin with cached blocks, so that long contexts are in the batch too.
        """
        limits = self.limits
        width = limits.widest + limits.widest // 16
        whole_blocks = min(len(cached), WIDEST_BATCH_CONTEXT) // limits.block if limits.caches_prefixes else 0
        requests = []
        for sent in range(1, width + 1):
            steps = 4 + round(self.effort.decode_steps * 0.4 * math.log(width / sent)) + self.rng.randint(0, 1)
            new = self._tokens(self.rng.choice((1, 2, 3, self.rng.randint(4, 15))) if sent < width / 2 else 1)
            if whole_blocks and self.rng.random() < min(0.3, 8 / limits.block):
                blocks = math.ceil(whole_blocks * self.rng.random() ** 4)
                requests.append(self._request(cached[: blocks * limits.block] + new, steps, reuse=c.SHARED))
            else:
                requests.append(self._request(new, steps))
        return Round(tuple(requests))

    def lap(self) -> Iterator[Round]:
        """Fills the pool once, with prompts short enough that one wrong token in any block shows clearly."""
        limits = self.limits
        tokens_left = min(limits.pool_tokens or 0, self.effort.max_lap_tokens) * 5 // 4
        length = max(self.effort.lap_prompt_tokens, 2 * limits.block, tokens_left // LAP_REQUESTS)
        repeating = []
        if tokens_left > DISTINCT_LAP_TOKENS and limits.takes_salts:
            repeating = [self._filling_its_blocks(length, 2) for _ in range(LAP_PROMPTS)]
        while tokens_left > 0 and limits.caches_prefixes:
            if repeating:
                prompts = self.rng.choices(repeating, k=4 * LAP_WIDTH)
                requests = [self._request(prompt, 2, salt=self._new_salt()) for prompt in prompts]
            else:
                steps = self.effort.decode_steps // 3 + 1
                requests = [self._request(self._filling_its_blocks(length, steps), steps) for _ in range(LAP_WIDTH)]
            tokens_left -= sum(len(request.prompt) for request in requests)
            yield Round(tuple(requests))

    def _filling_its_blocks(self, longest: int, steps: int) -> Tokens:
        """With its answer it ends a block, so that all of its blocks stay cached."""
        block = self.limits.block
        blocks = max(min(longest, self.limits.max_tokens - 1) // block, 1)
        return self._tokens(max(self.rng.randint((blocks + 1) // 2, blocks) * block - steps + 1, 1))

    def read_again(self, cached: TracerRequest) -> Round:
        """A long answer over its cached blocks, while another request writes to the pool."""
        steps = 3 * self.effort.decode_steps
        reader = self._request(cached.prompt + self._tokens(1), steps, salt=cached.salt, adapter=cached.adapter)
        return Round((reader, self._request(self._tokens(3), steps // 2)))

    # What has not yet occurred

    def _recipe(self) -> Recipe:
        rng, limits = self.rng, self.limits
        width = 1 if rng.random() < 0.15 else round(math.exp(rng.uniform(math.log(2), math.log(limits.widest + 1))))
        context = round(math.exp(rng.uniform(math.log(8), math.log(max(limits.max_tokens, 8) * 1.5))))
        return Recipe(
            width=min(width, limits.widest),
            context=min(context, limits.max_tokens - 2),
            reuse=rng.choice([None, None, None, c.SHARED, *c.REUSES]),
            echo=rng.random() < 0.4,
            staggered=rng.random() < 0.6,
            cancel=rng.random() < 0.2,
            preempt=rng.random() < 0.3,
        )

    def _intended(self, recipe: Recipe) -> set[frozenset[str]]:
        """The conditions, and the pairs of them, that a recipe may bring about."""
        limits = self.limits
        conditions = {c.DECODE, c.FIRST_CHUNK, c.RECYCLED, c.BLOCK_END, c.BLOCK_START}
        conditions |= {c.band(c.WIDTHS, recipe.width), c.band(c.CONTEXTS, recipe.context)}
        holds = {
            c.MIXED: recipe.width > 1,
            c.LATER_CHUNK: recipe.context * min(recipe.width, 4) > (limits.chunk_tokens or 0),
            c.AFTER_HIT: recipe.reuse is not None,
            c.SHARED: recipe.reuse is not None and recipe.width > 1,
            c.PREEMPTED: recipe.preempt,
            c.AFTER_CANCEL: recipe.cancel,
            c.BEYOND_WINDOW: recipe.context > (limits.window or recipe.context),
            c.INSIDE_CHUNK: recipe.echo,
            str(recipe.reuse): recipe.reuse is not None,
        }
        conditions |= {condition for condition, true in holds.items() if true}
        return {frozenset(pair) for size in (1, 2) for pair in combinations(conditions, size)}

    def draw(self, wanted: set[frozenset[str]]) -> Round:
        """Of some random recipes, the one that promises most of `wanted` for its cost. What was tried counts less."""

        def promise(recipe: Recipe) -> float:
            gain = math.fsum(0.5 ** self.tries[each] for each in self._intended(recipe) & wanted)
            cost = recipe.context * min(recipe.width, 3) + recipe.width * 100 + 1000
            return gain / math.sqrt(cost) if gain > 0.1 else 0.0

        recipe = max((self._recipe() for _ in range(CANDIDATES)), key=promise)
        self.tries.update(self._intended(recipe))
        return self.round_of(recipe)

    def round_of(self, recipe: Recipe) -> Round:
        """The first request leads. Only a few others are as long, unless they share its blocks."""
        rng, limits = self.rng, self.limits
        steps = self.effort.decode_steps if recipe.width <= 32 else self.effort.decode_steps // 3 + 2
        context = recipe.context if recipe.reuse is None else max(recipe.context, 2 * limits.block + 2)
        lead_prompt = self._tokens(self._near_an_edge(min(context, limits.max_tokens - 2 * steps)))
        lead = self._request(lead_prompt, 2 * steps, echo=recipe.echo and recipe.width < 3 and not recipe.reuse)
        if recipe.width == 1 and recipe.reuse and self.earlier:
            prompt, answer = rng.choice(self.earlier)
            lead = self._reusing(recipe.reuse, prompt, answer, steps)
        requests = [lead]
        for at in range(1, recipe.width):
            own_steps = rng.randint(steps // 2 + 1, steps + 1)
            if recipe.reuse and at % 4:
                source = rng.choice(self.earlier) if recipe.reuse == c.CONTINUED and self.earlier else (lead.prompt, ())
                request = self._reusing(recipe.reuse if at < 8 else c.SHARED, *source, own_steps)
            else:
                length = self._near_an_edge(context if at < 3 else min(context, 1500 // recipe.width + 2))
                request = self._request(self._tokens(length), own_steps, echo=recipe.echo and at < 6)
            joins = rng.randint(1, steps // 2 + 1) if recipe.staggered else int(request.reuse is not None and at > 1)
            cancel_after = rng.randint(1, 3) if recipe.cancel and at % 3 == 1 else None
            if cancel_after:
                request = replace(request, max_tokens=min(4 * steps, limits.max_tokens - len(request.prompt)))
            requests.append(replace(request, after_tokens=joins, cancel_after=cancel_after))
        preempts = recipe.preempt and limits.can_preempt
        return Round(tuple(requests), max(PREEMPT_AFTER_TOKENS, steps // 2) if preempts else None)

    def _reusing(self, reuse: str, prompt: Tokens, answer: Tokens, steps: int) -> TracerRequest:
        """A request that begins as another did."""
        rng, block = self.rng, self.limits.block
        tail = self._tokens(rng.choice((1, 1, 2, rng.randint(3, 24))))
        salt = None
        if reuse == c.FORKED:  # One token differs, anywhere in one of the last whole blocks.
            whole_blocks = max(len(prompt) // block * block, 1)
            place = rng.choice((whole_blocks - 1, rng.randrange(max(whole_blocks - 2 * block, 0), whole_blocks)))
            prompt = (*prompt[:place], (prompt[place] + 1) % VOCABULARY_SIZE, *prompt[place + 1 :], *tail)
        elif reuse == c.CONTINUED:
            prompt = (*prompt, *answer, *tail)
        elif reuse == c.SPLICED and self.earlier:  # Both parts are cached, but not one after the other.
            other = max((earlier for earlier, _ in self.earlier), key=len)
            prompt = (*other[:block], *prompt[rng.choice((0, block, block)) :], *tail)
        elif reuse == c.SALTED and self.limits.takes_salts:
            salt = self._new_salt()
        elif reuse != c.REPEATED:
            prompt = (*prompt[: rng.choice((len(prompt), max(len(prompt) // block * block, 1)))], *tail)
        return self._request(prompt, steps, reuse=reuse, salt=salt)

    def remember(self, requests: Sequence[TracerRequest], answers: Sequence[Tokens]) -> None:
        """Later rounds come back to the longest of these."""
        pairs = [
            (request.prompt, answer) for request, answer in zip(requests, answers, strict=True) if not request.salt
        ]
        self.earlier = sorted(pairs, key=lambda pair: -len(pair[0]))[:3] or self.earlier
