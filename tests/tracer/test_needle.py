"""A lost token that no usual step shows is found from many steps, and then shown by a needle."""

import numpy as np
import pytest

from harness.core.trace import TracerRequest
from harness.kinds.attention import AttentionLayer
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer.hypotheses import Reads, exact_fit
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.needle import needle_round
from tests.tracer.server import with_mistake

CONTEXT = 8192
LOST = 5816
SPEC = TracerSpec((AttentionLayer(heads=2, kv_heads=1, head_size=64, value_size=64),) * 2, max_tokens=CONTEXT)
ORACLE = Tracer(SPEC)
ROUNDING_OF_THE_BOUND = 0.08  # Its largest is then a third of the bound, as on a real engine.


def lose_a_token(scores, positions, age):
    scores[..., LOST] = -np.inf


def errors_of(server, sequence, steps):
    sequence = np.array(sequence)
    positions = np.arange(len(sequence) - 1 - steps, len(sequence) - 1)
    exact = ORACLE.exact(sequence, positions)
    rounding = np.random.default_rng(0).normal(0, ROUNDING_OF_THE_BOUND * ORACLE.bound * exact.scales)
    residuals = server.exact(sequence, positions).logits - exact.logits + rounding
    gross = np.zeros(steps, bool)
    return Errors(sequence, len(sequence), positions, exact.banks, exact.logits, residuals, exact.scales, gross, False)


def needles_for(server):
    sequence = np.random.default_rng(3).integers(VOCABULARY_SIZE, size=CONTEXT)
    errors = errors_of(server, sequence, steps=256)
    assert errors.by_step.max() < ORACLE.bound
    return needle_round(ORACLE, TracerRequest(tuple(sequence), 1), errors, block_tokens=16)


def test_rounding_alone_draws_no_needle():
    assert needles_for(ORACLE) is None


def worst_needle(layer):
    server = with_mistake(SPEC, layer, lose_a_token)
    answers = [errors_of(server, (*request.prompt, 0), steps=1) for request in needles_for(server).requests]
    return max(answers, key=lambda errors: errors.by_step[0])


@pytest.mark.parametrize("layer", [0, 1])
def test_a_needle_shows_the_lost_token(layer):
    assert worst_needle(layer).by_step[0] > 5 * ORACLE.bound


def test_a_needle_names_its_token_and_claims_no_more():
    reads = Reads(ORACLE, ORACLE.readouts[0], worst_needle(0), np.ones(1, bool))
    assert exact_fit(reads, [16]).description == f"token {LOST} is lost, and perhaps more"
