"""Lost precision is told from a wrong address. test_llama_cpp.py has the real engine that loses it."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from harness.api import verify_url
from harness.kinds.attention import AttentionLayer
from harness.kinds.tokens import BANK_SIZE, QUERY, VOCABULARY_SIZE, embedding
from harness.tracer.folder import write_folder
from harness.tracer.limits import Effort
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from tests.tracer.server import serving, with_mistake

SPEC = TracerSpec((AttentionLayer(2, 2, 16, 16),), dtype="float16", max_tokens=2048)


def adding_in_float16(tracer):
    (mixer,) = tracer.mixers

    def written(sequence, positions):
        weights = mixer.weights(sequence, positions)
        weights /= weights.max(axis=-1, keepdims=True)
        values = mixer.inputs[sequence] @ mixer.value.transpose(0, 2, 1)
        terms = (weights[..., None] * values[:, None]).astype(np.float16)
        outputs = np.add.accumulate(terms, axis=2)[:, :, -1] / weights.sum(axis=-1, keepdims=True)
        shares = outputs @ mixer.readout
        return shares, np.zeros_like(shares)

    mixer.written = written
    return tracer


def errors_of(engine, allowed):
    """Returns each step's error as a share of the bound, and which steps have a flat query."""
    sequence = np.random.RandomState(0).randint(VOCABULARY_SIZE, size=2048)
    positions = np.arange(1900, 2040)
    exact = engine.exact(sequence, positions)
    tops = {}
    for position, bank, logits in zip(positions.tolist(), exact.banks, exact.logits, strict=True):
        tops[position] = {token_name(SPEC.tag, bank * BANK_SIZE + slot): logit - 9 for slot, logit in enumerate(logits)}
    oracle = Tracer(replace(SPEC, float16_sums=allowed))
    errors = measure_errors(oracle, Labels(SPEC.tag), sequence.tolist(), len(sequence), tops)
    return errors.by_step / oracle.bound, embedding()[sequence[positions], QUERY.start] == 0


def test_sums_in_float16_pass_only_with_the_allowance_and_spare_flat_queries():
    engine = adding_in_float16(Tracer(SPEC))
    strict, is_flat = errors_of(engine, allowed=False)
    assert strict[is_flat].max() < 0.5 and strict.max() > 2
    assert errors_of(engine, allowed=True)[0].max() < 1


def lose_a_token(scores, positions, age):
    scores += np.where(positions == 700, -np.inf, 0)


def test_one_lost_token_of_two_thousand_shows_as_clearly_under_the_allowance():
    engine = adding_in_float16(with_mistake(SPEC, 0, lose_a_token))
    strict, is_flat = errors_of(engine, allowed=False)
    allowed, _ = errors_of(engine, allowed=True)
    assert np.array_equal(allowed[is_flat], strict[is_flat])
    assert np.median(allowed[is_flat]) > 1


@pytest.mark.parametrize(("pool_blocks", "code", "words"), [(None, 0, "loses precision"), (8, 1, "lost precision")])
def test_only_vllm_has_to_add_in_float32(cli, tmp_path, monkeypatch, pool_blocks, code, words):
    spec = replace(SPEC, max_tokens=400)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(verify_url, "Effort", partial(Effort, drawn_cost=500, decode_steps=8, long_decode_steps=24))
    write_folder(spec, tmp_path / "tracer")
    with serving(adding_in_float16(Tracer(spec)), pool_blocks=pool_blocks, echo_status=400) as url:
        found = cli("verify", "--url", url, "--tracer", "tracer", "--concurrency", "2", "--json")
    assert found[0] == code
    assert words in json.loads(found[1])["reason"]
