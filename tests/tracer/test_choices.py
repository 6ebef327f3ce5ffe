"""Holds the rules for a reply's tokens against a plain sampler, which may be told to overlook an option."""

from dataclasses import replace

import numpy as np
import pytest

from harness.core.trace import Options, TracerRequest
from harness.kinds.attention import AttentionLayer
from harness.tracer import clients
from harness.tracer.choices import TWINS, judge_reply, with_seeds_judged
from harness.tracer.draws import Draws
from harness.tracer.limits import OPTIONS, Effort, Limits
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.errors import Labels
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.protocol import Reply, body_of
from tests.tracer.sampler import choices_for

TRACER = Tracer(TracerSpec((AttentionLayer(2, 2, 16, 16),), max_tokens=256))
TAG = TRACER.spec.tag
DECIDE_THE_ANSWER = (*clients.SAMPLING, *clients.LOGITS, *clients.ENDINGS, "allowed_token_ids", "min_tokens")


def drawn(seed, *names):
    draws = Draws(seed, Limits(256, options=OPTIONS), Effort(), TRACER)
    return clients.with_options(draws, TracerRequest((*draws.tokens(5), 484), 24), *names)


def judged(request, draw=0, **changed_fields):
    body = body_of(request, TAG, 16, True) | changed_fields
    body = {name: value for name, value in body.items() if value is not None}
    reply = Reply(request)
    reply.add({"choices": choices_for(TRACER, body, np.random.default_rng(draw))})
    assert reply.shortfall() is None
    return judge_reply(TRACER, Labels(TAG), reply)


def is_wrong(errors):
    return errors.by_step.max() > TRACER.bound


@pytest.mark.parametrize("name", [*clients.MIXED_OPTIONS, "allowed_token_ids", "min_tokens", "logprob_token_ids"])
def test_an_answer_that_follows_its_options_is_right(name):
    for seed, other in enumerate(("no_logprobs", "top_p", "temperature")):
        request = drawn(seed, other, name)
        assert name in request.options.changed()
        assert not is_wrong(judged(request, seed))


@pytest.mark.parametrize("name", [name for name in DECIDE_THE_ANSWER if name != "seed"])
def test_an_option_that_the_server_overlooks_is_noticed(name):
    for seed in range(2):
        errors = judged(replace(drawn(seed, name), max_tokens=48), seed, **{name: None})
        assert is_wrong(errors) and errors.wrong_token


def test_a_greedy_request_without_logprobs_must_not_be_sampled():
    errors = judged(drawn(0, "no_logprobs"), temperature=1.0)
    assert "the request is greedy" in errors.wrong_token


def test_an_answer_must_not_end_early():
    request = drawn(0, "stop_token_ids")
    assert is_wrong(judged(request, stop_token_ids=list(range(544, 560))))


def test_choices_must_differ():
    assert "choices are the same" in judged(drawn(0, "n"), same_choices=True).wrong_token


def test_a_lone_logprob_is_checked():
    request = replace(drawn(0), options=Options(logprobs=1))
    assert (is_wrong(judged(request)), is_wrong(judged(request, raw_logits=True))) == (False, True)


@pytest.mark.parametrize(("seeds", "wrong"), [([0] * TWINS, False), ([0, 0, 0, 1, 1, 2], False), (range(TWINS), True)])
def test_one_seed_gives_one_answer_but_for_near_ties(seeds, wrong):
    request = replace(drawn(0), max_tokens=3, options=Options(temperature=1.2, seed=7))
    answers = [judged(request, draw, seed=None) for draw in seeds]
    assert any(map(is_wrong, with_seeds_judged([request] * TWINS, answers))) == wrong


def test_a_prompt_is_sent_as_the_options_say():
    request = TracerRequest((1, 2, 3, 4), 2, options=Options(messages=True, truncate_prompt_tokens=True))
    body = body_of(request, TAG, 5, True)
    assert body["messages"][0]["content"].split() == [token_name(TAG, token) for token in (2, 3, 4, 1, 2, 3, 4)]
    assert (body["truncate_prompt_tokens"], body["logprobs"], body["top_logprobs"]) == (4, True, 5)
