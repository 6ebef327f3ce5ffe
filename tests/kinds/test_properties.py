"""Properties that the oracle has for any mix of layers."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kinds.attention import AttentionLayer
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.mla import MlaLayer
from harness.kinds.tokens import BANK_SIZE, QUERY, VOCABULARY_SIZE, embedding
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec, spec_from_json

quick = settings(max_examples=25)
seeds = st.integers(0, 2**31)


@st.composite
def attention_layers(draw):
    kv_heads = draw(st.integers(1, 3))
    head_size = draw(st.sampled_from([8, 20, 32]))
    return AttentionLayer(kv_heads * draw(st.integers(1, 3)), kv_heads, head_size, head_size)


@st.composite
def specs(draw):
    full = draw(attention_layers())
    windowed = replace(full, window=draw(st.integers(1, 40)))
    mixes = [
        (full, full),
        (windowed, full),
        (replace(windowed, sinks=True), replace(full, sinks=True)),
        (MlaLayer(2, 64, 16, 16, 32),),
        (Mamba2Layer(4, 8, 16, 2, 4), full),
        (DeltaNetLayer(1, 2, 16, 16, 4), full),
    ]
    dtype = draw(st.sampled_from(["bfloat16", "float16", "float32"]))
    return TracerSpec(draw(st.sampled_from(mixes)), dtype, draw(st.sampled_from(["auto", "fp8"])))


def random_tokens(seed, count):
    return np.random.RandomState(seed).randint(0, VOCABULARY_SIZE, count)


def with_other_token(sequence, position):
    changed = sequence.copy()
    changed[position] = (changed[position] + 1) % VOCABULARY_SIZE
    return changed


@quick
@given(specs(), seeds, st.sets(st.integers(0, 199), min_size=1, max_size=5))
def test_a_step_depends_neither_on_later_tokens_nor_on_which_other_steps_are_checked(spec, seed, chosen):
    tracer = Tracer(spec)
    sequence = random_tokens(seed, 200)
    positions = np.array(sorted(chosen))
    of_all = tracer.exact(sequence, np.arange(200))
    of_some = tracer.exact(sequence[: positions[-1] + 1], positions)
    np.testing.assert_allclose(of_some.logits, of_all.logits[positions], atol=2e-4)
    np.testing.assert_allclose(of_some.scales, of_all.scales[positions], rtol=1e-2)


@quick
@given(specs(), seeds)
def test_an_earlier_token_moves_every_head_of_every_layer_that_can_see_it(spec, seed):
    tracer = Tracer(spec)
    sequence = random_tokens(seed, 12)
    later = np.arange(1, 12)
    moved = tracer.exact(sequence, later).written - tracer.exact(with_other_token(sequence, 0), later).written
    for readout in tracer.readouts:
        sees_it = getattr(spec.layers[readout.layer], "window", None) != 1
        assert (np.abs(moved[:, readout.columns]).max() > 0.01) == sees_it


@quick
@given(attention_layers(), st.integers(2, 40), seeds)
def test_a_window_holds_exactly_its_number_of_tokens(layer, window, seed):
    tracer = Tracer(TracerSpec((replace(layer, window=window),)))
    sequence = random_tokens(seed, 60)
    sequence[-1] = next(token for token in range(VOCABULARY_SIZE) if not embedding()[token, QUERY].any())
    last = np.array([59])
    written = tracer.exact(sequence, last).written
    assert (tracer.exact(with_other_token(sequence, 59 - window), last).written == written).all()
    assert (tracer.exact(with_other_token(sequence, 60 - window), last).written != written).any()


@quick
@given(specs(), seeds, st.integers(0, 28), st.integers(1, BANK_SIZE - 1))
def test_exact_logprobs_pass_and_one_wrong_logprob_fails_its_own_step(spec, seed, wrong_step, wrong_slot):
    tracer = Tracer(spec)
    sequence = random_tokens(seed, 30)
    exact = tracer.exact(sequence, np.arange(29))
    logprobs = exact.logits - np.random.RandomState(seed).rand(29, 1) * 10
    logprobs[wrong_step, wrong_slot] += 1.5 * tracer.bound * exact.scales[wrong_step, wrong_slot]
    tops = {}
    for position, bank in enumerate(exact.banks):
        tops[position] = {f"token_id:{bank * BANK_SIZE + slot}": x for slot, x in enumerate(logprobs[position])}
    errors = measure_errors(tracer, Labels(spec.tag), sequence.tolist(), 31, tops)
    assert np.flatnonzero(errors.by_step > tracer.bound).tolist() == [wrong_step]


@given(specs())
def test_a_spec_survives_its_json(spec):
    read = spec_from_json(spec.to_json())
    assert (read, read.tag) == (spec, spec.tag)


@quick
@given(seeds)
def test_a_delta_net_gives_a_few_positions_the_logits_that_it_gives_among_all(seed):
    tracer = Tracer(TracerSpec((DeltaNetLayer(1, 2, 16, 16, 4), AttentionLayer(1, 1, 8, 8))))
    rng = np.random.default_rng(seed)
    sequence = rng.integers(VOCABULARY_SIZE, size=100)
    few = np.sort(rng.choice(100, size=3, replace=False))
    among_all = tracer.exact(sequence, np.arange(100)).logits[few]
    np.testing.assert_allclose(tracer.exact(sequence, few).logits, among_all, atol=1e-4)
