import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.serve_command import ServeCommand
from harness.engine import tracer_model
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotMirror, CannotSplit, ModelLayers, OtherLayer, Workers
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.mla import MlaLayer
from harness.kinds.short_conv import ShortConvLayer
from harness.plugin import settings as plugin
from harness.tracer.mirror import FULL, INTERPRETED, ON_CPU, mirror
from harness.tracer.model.adapter import adapted
from harness.tracer.model.checkpoint import checkpoint_files
from harness.tracer.model.oracle import Tracer

LARGE = AttentionLayer(64, 8, 128, 128)
WINDOWED = AttentionLayer(64, 8, 128, 128, window=4096)
STATE = Mamba2Layer(64, 64, 128, 1, 4)


def model_of(*layers):
    return ModelLayers(layers=layers, dtype="bfloat16")


YARN = (("factor", 4.0), ("rope_type", "yarn"))


@pytest.mark.parametrize(
    ("attention", "lacking"),
    [
        (replace(LARGE, alibi="linear"), "ALiBi"),
        (replace(LARGE, rope=YARN), "YaRN"),
        (replace(LARGE, soft_cap=50.0), "the soft cap on scores"),
        (replace(LARGE, chunk=8192), "chunked local attention"),
        (replace(LARGE, reads=1), "layers that read another layer's cache"),
    ],
)
def test_what_a_model_has_and_its_tracer_lacks_is_named(attention, lacking):
    spec = mirror(model_of(STATE, replace(attention, reads=None), attention), "hybrid", FULL)
    assert spec.not_mirrored == (lacking,)
    assert not spec.traits()


@given(
    st.sampled_from([1, 2, 3, 4, 8]),
    st.sampled_from([1, 2, 3, 7, 8, 16]),
    st.sampled_from([None, STATE, Mamba2Layer(96, 64, 128, 8, 4), DeltaNetLayer(16, 48, 128, 128, 4)]),
    st.sampled_from([ON_CPU, INTERPRETED]),
    st.builds(Workers, st.sampled_from([1, 2, 3, 4, 8, 16]), st.integers(1, 5), st.sampled_from([1, 1, 2, 4])),
)
def test_a_tracer_divides_among_the_workers_that_its_model_does(kv_heads, group, state, size, workers):
    attention = AttentionLayer(kv_heads * group, kv_heads, 128, 128)
    model = model_of(*[state or attention, attention] * 10)
    try:
        for layer in model.layers:
            layer.check_workers(workers)
    except CannotSplit:
        return
    spec = mirror(model, "split", replace(size, workers=workers))
    for layer in spec.layers:
        layer.check_workers(workers)
    assert len(spec.layers) % workers.pp == 0
    assert spec.of_kind(AttentionLayer)[0].kv_heads >= min(kv_heads, workers.tp)


def test_the_vocabulary_and_the_mlp_divide_among_three_workers():
    spec = mirror(model_of(AttentionLayer(9, 3, 64, 64)), "three", replace(FULL, workers=Workers(tp=3)))
    config = json.loads(checkpoint_files(Tracer(spec))["config.json"])
    assert (config["vocab_size"] % (3 * 64), config["intermediate_size"] % 3) == (0, 0)


def test_both_sides_of_a_pair_serve_one_tracer_that_the_wider_side_can_divide(monkeypatch):
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: model_of(LARGE))
    env = {plugin.PLATFORM: "cpu", plugin.INTERPRET: "1"}
    prefill = ServeCommand("org/model", ("-tp", "4"), env)
    engine = tracer_model.tracer_engine(ServeCommand("org/model", (), env, prefill=prefill))
    assert engine.spec.layers[0].kv_heads == 4
    assert engine.command.prefill.model == engine.command.model


def test_a_large_model_keeps_its_cache_and_says_what_it_lost():
    spec = mirror(model_of(*[LARGE] * 80), "large", ON_CPU)
    assert (spec.layers, spec.shrunk) == ((LARGE,) * 4, ("4 of 80 layers",))
    wider = mirror(model_of(*[AttentionLayer(128, 8, 128, 128)] * 4), "wider", ON_CPU)
    assert (wider.layers, wider.shrunk) == ((LARGE,) * 4, ("64 of 128 query heads",))


def test_each_kind_of_layer_comes_twice_and_contexts_pass_the_window():
    spec = mirror(model_of(*([WINDOWED] * 5 + [LARGE]) * 8), "windows", FULL, max_tokens=2048)
    assert [layer.window for layer in spec.layers] == [1536, 1536, None] * 2


@pytest.mark.parametrize(
    ("layers", "cache_dtype", "reason"),
    [
        ((OtherLayer("sparse attention"),), "auto", "it has sparse attention"),
        ((Mamba2Layer(8, 64, 128, 1, 4),), "auto", "no attention layer"),
        ((LARGE,), "nvfp4", "cannot round"),
    ],
)
def test_what_cannot_be_mirrored_has_a_reason(layers, cache_dtype, reason):
    with pytest.raises(CannotMirror, match=reason):
        mirror(model_of(*layers), "other", FULL, kv_cache_dtype=cache_dtype)


def test_the_tracers_command_keeps_the_caches_flags_and_names_those_it_drops(monkeypatch):
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: model_of(LARGE))
    flags = ("--block-size", "48", "--quantization", "awq", "--max-model-len=4K", "--kv-cache-dtype", "fp8")
    engine = tracer_model.tracer_engine(ServeCommand("org/model", flags))
    assert (engine.spec.max_tokens, engine.spec.kv_cache_dtype) == (4096, "fp8")
    assert "--block-size 48" in engine.command.shell() and "awq" not in engine.command.shell()
    assert "--quantization" in engine.notes[0]


def test_a_dropped_flag_that_concerns_the_cache_is_named_as_not_mirrored(monkeypatch):
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: model_of(LARGE))
    flags = ("--speculative-config", '{"method": "medusa"}', "--kv-cache-dtype-skip-layers", "0")
    lacking = tracer_model.tracer_engine(ServeCommand("org/model", flags)).spec.not_mirrored
    assert set(lacking) == {"the draft model", "the layers that are left out of the cache's quantisation"}


def test_layers_that_share_a_cache_read_the_last_layer_of_their_kind():
    full = AttentionLayer(32, 4, 512, 512)
    sliding = AttentionLayer(32, 16, 256, 256, window=512)
    readers = [replace(sliding, reads=10)] * 5 + [replace(full, reads=11)]
    spec = mirror(model_of(*([sliding] * 5 + [full]) * 2, *readers), "sharing", ON_CPU)
    assert [layer.reads for layer in spec.layers] == [None] * 6 + [4, 5]
    assert spec.not_mirrored == ()
    mixers = adapted(Tracer(spec), "a.1").mixers
    assert (mixers[6].value == mixers[4].value).all() and (mixers[6].query != mixers[4].query).any()


@pytest.mark.parametrize(
    "layers",
    [
        [replace(WINDOWED, soft_cap=50.0), replace(LARGE, soft_cap=50.0)],
        [replace(LARGE, chunk=8192)] * 3 + [LARGE],
        [AttentionLayer(112, 112, 128, 128, alibi="linear")],
        [AttentionLayer(71, 1, 64, 64, alibi="linear")],
        [AttentionLayer(48, 4, 128, 128, alibi="sqrt")],
        [ShortConvLayer(2048, 3), AttentionLayer(32, 8, 64, 64)],
    ],
)
@pytest.mark.parametrize("size", [FULL, INTERPRETED])
def test_a_large_model_loses_no_trait_and_gets_a_small_tracer(layers, size):
    model = model_of(*layers * 8)
    spec = mirror(model, "large", size)
    assert (spec.traits(), spec.not_mirrored) == (model.traits(), ())
    assert Tracer(spec).hidden_size <= 2048


@pytest.mark.parametrize(
    ("parameters", "name"),
    [({"rope_type": "dynamic"}, "dynamic RoPE"), ({"rope_type": "default", "mrope_section": (16, 24, 24)}, "M-RoPE")],
)
def test_a_rope_that_the_oracle_lacks_is_named_and_the_scales_stay(parameters, name):
    spec = mirror(model_of(replace(LARGE, rope=tuple(parameters.items()))), "odd", FULL, kv_cache_dtype="fp8")
    assert (spec.not_mirrored, spec.scaled) == ((name,), True)


def test_mla_with_an_fp8_cache_names_the_scales_that_it_lacks():
    spec = mirror(model_of(MlaLayer(16, 512, 64, 128, 128)), "latent", FULL, kv_cache_dtype="fp8")
    assert spec.not_mirrored == ("the scales of a quantised cache",)


def test_scales_for_each_head_are_refused(tmp_path):
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head"}
    config = {"model_type": "llama", "quantization_config": {"kv_cache_scheme": scheme}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CannotMirror, match="a scale for each head"):
        tracer_model.tracer_engine(ServeCommand(str(tmp_path)))


def test_overrides_of_the_config_reach_vllm_however_they_are_written(monkeypatch):
    monkeypatch.setattr(tracer_model, "layers_of", layers_of := Mock(return_value=model_of(LARGE)))
    flags = ("--hf-overrides.rope_parameters.rope_type", "linear", "--hf-overrides.rope_parameters.factor=4")
    tracer_model.tracer_engine(ServeCommand("org/model", flags))
    assert layers_of.call_args.args[2] == {"rope_parameters": {"rope_type": "linear", "factor": 4}}
