import pytest

from harness.core.serve_command import ServeCommand
from harness.engine import tracer_model
from harness.models.layers import AttentionLayer, Mamba2Layer, ModelLayers, OtherLayer
from harness.tracer.mirror import FULL, ON_CPU, mirror
from harness.tracer.model.architectures import CannotMirror

LARGE = AttentionLayer(64, 8, 128, 128)
WINDOWED = AttentionLayer(64, 8, 128, 128, window=4096)


def model_of(*layers):
    return ModelLayers(layers=layers, dtype="bfloat16")


def test_layers_that_share_a_cache_are_named_as_left_out():
    spec = mirror(ModelLayers((LARGE,) * 4, "bfloat16", shared_layers=10), "sharing", FULL)
    assert spec.shrunk == ("none of the 10 layers that read another layer's cache",)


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
