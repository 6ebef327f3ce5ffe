"""Makes the rounds that real clients cause: every option of a request in mixed batches, and the engine's states."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE
from harness.tracer import conditions as c
from harness.tracer.choices import TWIN_TOKENS, TWINS
from harness.tracer.draws import Draws
from harness.tracer.features import with_drafts
from harness.tracer.protocol import bank_at

# A request may have one option of each group.
SAMPLING = ("temperature", "seed", "top_k", "top_p", "min_p")
PENALTIES = {"presence_penalty": (2.0, -2.0), "frequency_penalty": (2.0,), "repetition_penalty": (1.2, 1.5)}
LOGITS = (*PENALTIES, "logit_bias", "bad_words", "structured_outputs")
ENDINGS = ("stop", "stop_token_ids", "repetition_detection")
FORMS = ("no_logprobs", "logprobs", "messages", "text", "truncate_prompt_tokens", "priority")
DELIVERIES = ("stream", "stream_interval", "n")
MIXED_OPTIONS = (*SAMPLING, *LOGITS, *ENDINGS, *FORMS, *DELIVERIES)
# Another request's tokens must not wait for these, and they cannot be cancelled at a given token.
UNTIMELY = (*ENDINGS, *DELIVERIES)

# Only the API server acts on these, so a cell whose steps are dear leaves them to its drawn rounds.
OF_THE_API_SERVER = ("messages", "text", "truncate_prompt_tokens", "priority", "stream", "stream_interval")
OVER_DRAFTS = (
    "bad_words",
    "structured_outputs",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "top_k",
    "no_logprobs",
)

MIN_STEPS = 4
AIMED_STEPS = 16  # Lists of tokens are aimed at so many of an answer's first steps.
SHORT_QUERY_CONTEXT = 96
EXHAUSTING_WIDTH = 6
OVERFILL_WIDTH = 32
OVERFILL_STEPS = 96
MAX_OVERFILL_TOKENS = 250_000
PAUSE = ("/pause?mode=keep&clear_cache=false", "/resume")
SLEEP = ("/sleep?level=1&mode=keep", "/wake_up")


def _some_of_each_bank(draws: Draws, request: TracerRequest, count: int, steps: int = AIMED_STEPS) -> list[int]:
    tokens = []
    for step in range(min(request.max_tokens, steps)):
        tokens += draws.rng.sample(bank_at(request, step), count)
    return tokens


def _drawn_values(draws: Draws, request: TracerRequest, name: str) -> dict[str, Any]:
    """Draws an option, with any that it needs, so that a server which ignored it would answer differently."""
    rng = draws.rng
    last = request.prompt[-1]
    end = rng.randrange(request.max_tokens // 2, request.max_tokens)
    if name in PENALTIES:  # A few tokens are raised above all others, so they repeat. The first is in the prompt.
        penalty = rng.choice(PENALTIES[name])
        raised_tokens = 3 if name == "frequency_penalty" else BANK_SIZE  # The others act on a token only once.
        if "logit_bias" not in draws.usable_options:
            return {name: penalty}
        return {name: penalty, "logit_bias": tuple((last ^ bits, 100.0) for bits in range(raised_tokens))}
    match name:
        case "temperature":
            return {name: rng.choice((0.7, 1.0, 1.2))}
        case "seed":
            return {name: rng.randrange(2**31), "temperature": rng.choice((0.02, 1.0))}
        case "top_k":
            return {name: rng.choice((1, 2, 3)), "temperature": 1.2}
        case "top_p" if "top_k" in draws.usable_options:
            # Alone, vLLM's Triton kernel would shift the logits by ten of their deviations. A tracer's then underflow.
            return {name: rng.choice((0.1, 0.3)), "top_k": 12, "temperature": 1.0}
        case "top_p":
            return {name: rng.choice((0.1, 0.3)), "temperature": 1.0}
        case "min_p":
            return {name: rng.choice((0.6, 0.9)), "temperature": 0.7}
        case "logit_bias":
            raised = dict.fromkeys(_some_of_each_bank(draws, request, 2), 5.0)
            return {name: tuple((dict.fromkeys(_some_of_each_bank(draws, request, 4), -100.0) | raised).items())}
        case "allowed_token_ids" if "logit_bias" not in draws.usable_options:  # Then this tests the penalties.
            return {name: (last, last ^ 1, last ^ 2), "frequency_penalty": 2.0, "presence_penalty": 2.0}
        case "allowed_token_ids":
            return {name: tuple(_some_of_each_bank(draws, request, 3))}
        case "bad_words":
            pair = draws.greedy_answer(request, 2)
            singles = _some_of_each_bank(draws, request, BANK_SIZE // 2, 6)[BANK_SIZE:]
            return {name: (pair, *((token,) for token in singles))}
        case "stop":
            return {name: tuple({token // 10 if token >= 100 else token for token in bank_at(request, end)})[:4]}
        case "stop_token_ids":
            return {name: tuple(bank_at(request, end))}
        case "min_tokens":  # The last step that may not stop has one way out, and the next has none.
            return {name: end, "stop_token_ids": (*bank_at(request, end - 1)[1:], *bank_at(request, end))}
        case "repetition_detection":
            return {name: max(end, 2), "logit_bias": ((last, 100.0),)}
        case "logprobs":
            return {name: rng.choice((0, 1, 2, 5))}
        case "priority":  # A negative one would overtake a server's other clients.
            return {name: rng.randint(1, 9)}
        case "stream":
            return {name: False}
        case "stream_interval":
            return {name: rng.randint(2, 5)}
        case "n":
            return {name: rng.randint(2, 3), "temperature": 1.0}
        case "use_beam_search":
            return {name: True, "n": 3, "stream": False, "logprobs": 6}
        case "logprob_token_ids":
            return {name: tuple(_some_of_each_bank(draws, request, 1, MIN_STEPS))}
    return {name: True}


def with_options(draws: Draws, request: TracerRequest, *names: str) -> TracerRequest:
    """Gives a request these options, and leaves out any that its server does not take."""
    options = request.options
    for name in names:
        if name in draws.usable_options:
            wider = replace(options, **_drawn_values(draws, request, name))
            if wider.alters_logits and not draws.limits.raw_logprobs:
                wider = replace(wider, no_logprobs=True)
            if wider.changed().keys() <= draws.usable_options:
                options = wider
    can_echo = options.has_top_logprobs and options.n == 1 and not (options.messages or options.truncate_prompt_tokens)
    return replace(request, options=options, echo=request.echo and can_echo)


def _with_any_options(draws: Draws, request: TracerRequest, is_timed: bool) -> TracerRequest:
    names = []
    for group in (SAMPLING, LOGITS + ENDINGS, FORMS, DELIVERIES):
        name = draws.rng.choice(group)
        if draws.rng.random() < 0.45 and not (is_timed and name in UNTIMELY):
            names.append(name)
    if request.max_tokens > 2 * AIMED_STEPS:  # A long grammar is slow to compile.
        names = [name for name in names if name != "structured_outputs"]
    if "structured_outputs" in names:  # It leaves fewer tokens than `top_k`, so `top_p` would act alone.
        names = [name for name in names if name != "top_p"]
    if not draws.limits.combines_options:
        names = names[-1:]
    return with_options(draws, request, *names)


def varied(draws: Draws, drawn: Round) -> Round:
    """Gives a drawn round to clients, now and then. The others keep their logprobs, which show smaller errors."""
    style = draws.rng.random()
    requests = list(drawn.requests)
    for index, request in enumerate(requests):
        if style < 0.1:
            requests[index] = with_options(draws, request, "no_logprobs")
        elif style < 0.5 and draws.rng.random() < 0.4:
            requests[index] = _with_any_options(draws, request, is_timed=not index or bool(request.cancel_after))
    return replace(drawn, requests=tuple(requests))


def _short_request(draws: Draws, blocks: float = 0.0) -> TracerRequest:
    """Draws a request whose context is so short that a wrong slot often changes the likeliest token."""
    steps = max(draws.steps, MIN_STEPS) + draws.rng.randint(0, 2)
    length = int(blocks * draws.limits.block) + draws.rng.randint(2, 8)
    *start, last = draws.tokens(max(min(length, draws.limits.max_tokens - steps), 1))
    return draws.request((*start, last & ~BANK_SIZE), steps)  # A bias can lift an even bank over the next.


def _continued(draws: Draws) -> Round:
    """Reads, with logprobs, what the last round has left in the cache."""
    return Round(tuple(draws.reusing(c.CONTINUED, *earlier, draws.steps // 3 + 1) for earlier in draws.earlier))


def every_option(draws: Draws) -> Iterator[Round]:
    """Mixes one request with each option among plain ones.

    Those in the first rows end early, so that the others are moved there. Late ones take over the rows that they left.
    """
    if not draws.usable_options:
        return
    pace = 1 if draws.limits.follows_cues else 3  # Without cues, the last request may arrive several steps late.
    requests = []
    for name in MIXED_OPTIONS:
        if name not in OF_THE_API_SERVER or draws.steps >= MIN_STEPS:
            request = _short_request(draws)
            requests.append(with_options(draws, draws.request(request.prompt, pace * request.max_tokens), name))
    draws.rng.shuffle(requests)
    others = len(requests) if draws.limits.widest > 2 * len(requests) else 3
    early_steps = pace * max(draws.steps // 3, 2)
    lead = draws.request(draws.tokens(draws.limits.block + 2), early_steps + 3)
    leaving = [draws.request(draws.tokens(2), early_steps) for _ in range(others)]
    joining = [draws.request(draws.tokens(2), 3, after_tokens=lead.max_tokens) for _ in range(others)]
    yield Round((lead, *leaving, *requests, *joining))

    if not draws.limits.is_ours:  # Alone, a request decides which path its whole batch takes.
        for name in MIXED_OPTIONS:
            yield Round((with_options(draws, _short_request(draws, 2), name),))


def options_over_drafts(draws: Draws) -> Iterator[Round]:
    """Has n-grams draft tokens that a request's options then forbid, or that end its answer."""
    limits = draws.limits
    if not (limits.draft_tokens and draws.usable_options) or limits.draft_model:  # A draft model drafts at every step.
        return
    requests = []
    for name in OVER_DRAFTS:
        request = draws.request(draws.tokens(min(4 * limits.lookup_tokens + 32, limits.max_tokens // 2)), 2)
        requests.append(with_options(draws, with_drafts(draws, request, limits.draft_tokens + 3), name))
    yield Round(tuple(requests))


def delicate_options(draws: Draws) -> Iterator[Round]:
    """Sends two options in the one kind of batch in which vLLM 0.30's V1 runner gets them right.

    If it moves a row with `allowed_token_ids`, it leaves the mask behind, so that request keeps the first row.
    Under async scheduling it loses count of `min_tokens` when a request with a penalty joins, so none does.
    """
    lead = with_options(draws, _short_request(draws), "allowed_token_ids")
    leaving = draws.request(draws.tokens(8), 2, after_tokens=1)
    moving = with_options(draws, replace(_short_request(draws), after_tokens=1), "min_tokens")
    if lead.options.changed() or moving.options.changed():
        yield Round((lead, leaving, moving))


def without_logprobs(draws: Draws) -> Iterator[Round]:
    """Has nobody ask for logprobs: alone, and then in batches with hits, chunks and every kind of decoding."""
    if "no_logprobs" not in draws.usable_options:
        return
    alone = with_options(draws, _short_request(draws, 1.5), "no_logprobs")
    yield Round((alone,))
    requests = [_short_request(draws, blocks) for blocks in (2, 0.7, 0)]
    requests.append(replace(draws.reusing(c.CONTINUED, *draws.earlier[0], alone.max_tokens), after_tokens=2))
    requests.append(replace(with_options(draws, _short_request(draws), "top_p"), after_tokens=3))
    requests.append(draws.request(draws.tokens(draws.effort.fill_prompt_tokens), 2, after_tokens=1))
    yield Round(tuple(with_options(draws, request, "no_logprobs") for request in requests))
    yield _continued(draws)

    if not draws.limits.is_ours:  # A cell has less time.
        wide = []
        for _ in range(draws.limits.widest):
            request = _with_any_options(draws, _short_request(draws, draws.rng.random() * 2), is_timed=False)
            wide.append(with_options(draws, request, "no_logprobs") if draws.limits.combines_options else request)
        yield Round(tuple(wide))


def all_sampling(draws: Draws) -> Iterator[Round]:
    """Has nobody be greedy. Some requests are the same, with one seed."""
    if "temperature" not in draws.usable_options:
        return
    requests = [with_options(draws, draws.request(draws.tokens(2), 2 * draws.steps), "temperature")]
    twin = with_options(draws, draws.request(draws.tokens(3), TWIN_TOKENS), "seed", "temperature")
    if twin.options.seed is not None:
        requests += [twin] * TWINS
    yield Round(tuple(requests))


def chosen_logprobs(draws: Draws) -> Iterator[Round]:
    """Names the tokens whose logprobs it wants. vLLM 0.30 would give them to the whole batch, so all of it does."""
    if "logprob_token_ids" in draws.usable_options:
        yield Round(tuple(with_options(draws, _short_request(draws), "logprob_token_ids") for _ in range(2)))


def beam_search(draws: Draws) -> Iterator[Round]:
    if "use_beam_search" in draws.usable_options:
        request = draws.request(draws.tokens(max(2 * draws.limits.block - 2, 1)), 4)
        yield Round((_short_request(draws), with_options(draws, request, "use_beam_search")))


def idle(draws: Draws) -> Iterator[Round]:
    """Leaves the engine alone. A stranger wakes it, and then the blocks that were freed last are hit."""
    if not draws.effort.idle_s:
        return
    yield Round((draws.request(draws.tokens(2 * draws.limits.block + 1), 2),))
    steps = max(draws.steps, MIN_STEPS)
    reader = replace(draws.reusing(c.CONTINUED, *draws.earlier[0], 2 * steps), after_tokens=2)
    yield Round((_short_request(draws), reader), idle_s=draws.effort.idle_s)


def pause_and_sleep(draws: Draws) -> Iterator[Round]:
    """Pauses running requests, and puts them to sleep. What was cached before the sleep is then asked for again."""
    limits = draws.limits
    if not limits.can_pause:
        return
    for calls in [PAUSE] + [SLEEP] * limits.can_sleep:
        cached = _continued(draws).requests[-1]
        lead = draws.request(draws.tokens(limits.block + 1), 3 * max(draws.steps, MIN_STEPS))
        yield Round((lead, with_options(draws, _short_request(draws, 1), "frequency_penalty")), calls=calls)
    yield Round((cached, *_continued(draws).requests[:1]))


def short_queries(draws: Draws) -> Iterator[Round]:
    """Has a batch's longest query be two tokens, and then three, by which kernels choose a path.

    Then new prompts join ahead of short ones, all with options, so that a backend which sorts its rows swaps them.
    """
    limits = draws.limits
    context = max(SHORT_QUERY_CONTEXT // limits.block, 1) * limits.block
    if limits.draft_tokens or context + 16 > limits.max_tokens:  # Drafts make such queries anyway.
        return
    cached = draws.tokens(context)
    requests = [draws.request(cached + draws.tokens(1), 10)]
    for tokens in (2, 3):
        requests.append(draws.request(cached + draws.tokens(tokens), 1, after_tokens=tokens, reuse=c.SHARED))
    for name in ("top_k", "presence_penalty"):
        requests.append(with_options(draws, draws.request(draws.tokens(5), MIN_STEPS, after_tokens=5), name))
    for name in ("logit_bias", "bad_words"):
        request = draws.request(cached + draws.tokens(1), MIN_STEPS, after_tokens=5, reuse=c.SHARED)
        requests.append(with_options(draws, request, name))
    yield Round(tuple(requests))
    for tokens in (2, 3):
        yield Round((draws.request(cached + draws.tokens(tokens), 1, reuse=c.SHARED),))


def out_of_blocks(draws: Draws) -> Iterator[Round]:
    """Has running requests outgrow the pool, so that the scheduler preempts by itself and reuses blocks at once."""
    limits = draws.limits
    drawn = _in_a_shrunk_pool(draws) if limits.follows_cues else _larger_than_the_pool(draws)
    if drawn is None or not limits.can_run_out:
        return
    yield drawn
    again = []
    for request in drawn.requests[:: 1 if limits.connector else 3]:
        again.append(draws.request(request.prompt + draws.tokens(1), 2, reuse=c.SHARED))
    yield Round(tuple(again), reset_before=bool(limits.connector))


def _in_a_shrunk_pool(draws: Draws) -> Round | None:
    """Has our scheduler withhold all free blocks just before these requests need their next."""
    limits = draws.limits
    block = limits.block
    width = min(EXHAUSTING_WIDTH, limits.widest)
    most_blocks = 3 if block <= 32 else 2
    prefill_steps = math.ceil(width * most_blocks * block / (limits.chunk_tokens or limits.max_tokens))
    steps = prefill_steps + 8
    most_blocks = min(most_blocks, (limits.max_tokens - steps) // block)
    if width < 2 or not most_blocks:
        return None
    requests = []
    for index in range(width):
        room = draws.rng.randint(1, 2) if index else prefill_steps + 4
        length = (most_blocks - index % most_blocks) * block - room
        requests.append(draws.request(draws.tokens(max(length, 1)), steps, after_tokens=min(index, 1)))
    requests[0] = with_options(draws, requests[0], "priority")  # Under that policy, the victim is the first row.
    requests[-1] = with_options(draws, requests[-1], "frequency_penalty")
    requests[1] = with_options(draws, requests[1], "seed")
    # One ends early, and another waits for its blocks.
    ending = draws.request(draws.tokens(most_blocks * block + 1), 2, after_tokens=1)
    waiting = draws.request(draws.tokens(most_blocks * block + 1), 2, after_tokens=prefill_steps + 1)
    return Round((requests[0], ending, *requests[1:], waiting), exhaust_after=prefill_steps + 1)


def _larger_than_the_pool(draws: Draws) -> Round | None:
    """Sends prompts that fill the pool. The first answers last until it is full, and then need new blocks."""
    limits = draws.limits
    if not 0 < (limits.pool_tokens or 0) <= MAX_OVERFILL_TOKENS or limits.pair:
        return None
    assert limits.pool_tokens
    steps = min(OVERFILL_STEPS, limits.max_tokens // 2)
    length = max(min(limits.pool_tokens // OVERFILL_WIDTH, limits.max_tokens - steps), 1)
    count = min(limits.pool_tokens // length + 1, limits.widest)
    if count * (length + steps) < limits.pool_tokens:
        return None
    requests = [draws.request(draws.tokens(length), steps) for _ in range(count)]
    for index in range(count * 3 // 4, count, 2):  # The last to arrive are preempted first.
        requests[index] = with_options(draws, requests[index], draws.rng.choice(("no_logprobs", *PENALTIES, *SAMPLING)))
    return Round(tuple(requests))
