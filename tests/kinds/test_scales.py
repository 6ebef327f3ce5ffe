"""A tracer's scales, under a cache that torch quantises inside transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from harness.kinds.attention import AttentionLayer
from harness.kinds.base import ModelLayers
from harness.kinds.rounding import error_bound
from harness.kinds.tokens import BANK_SIZE, BANKS, VOCABULARY_SIZE, embedding
from harness.tracer.mirror import FULL, mirror
from harness.tracer.model.adapter import adapted
from harness.tracer.model.checkpoint import write_checkpoint
from harness.tracer.model.oracle import Tracer

MODEL = ModelLayers((AttentionLayer(4, 2, 64, 64),) * 2)
RANDOM = np.random.RandomState(0).randint(0, VOCABULARY_SIZE, 200)
WITH_A_RUN = np.concatenate([RANDOM[:40], np.full(400, RANDOM[40]), RANDOM[100:]])


def in_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def times_bound(kv_cache_dtype, folder, monkeypatch, sequence=RANDOM, mistake=None):
    """The attention rounds all that an fp8 kernel may: queries, keys, values and weights."""
    tracer = Tracer(mirror(MODEL, "scaled", FULL, kv_cache_dtype=kv_cache_dtype))
    write_checkpoint(tracer, folder)
    config = json.loads((folder / "config.json").read_text())
    per_token = config.pop("quantization_config", None) is None
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")

    def scale_of(values, name, layer):
        if per_token:
            return values.float().abs().amax(-1, keepdim=True) / 448
        if mistake == "never loaded":
            return 1.0
        return float(tensors[f"model.layers.{layer}.self_attn.{name}_scale"][0])

    def attention(module, query, key, value, mask, scaling, **_):
        layer = module.layer_idx
        key_scale, value_scale = scale_of(key, "k", layer), scale_of(value, "v", layer)
        key, value = in_fp8(key.float() / key_scale), in_fp8(value.float() / value_scale)
        if mistake == "the keys' scale":
            value_scale = key_scale
        if mistake == "another layer's scale":
            key_scale = scale_of(key, "k", 1 - layer)
        if mistake == "another token's scale":
            value_scale = value_scale.roll(1, dims=2)
        query = query.float()
        if not per_token:
            query = in_fp8(query / scale_of(query, "q", layer)) * scale_of(query, "q", layer)
        scores = query @ (key * key_scale).repeat_interleave(2, 1).mT * scaling + mask
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mass = weights.sum(-1, keepdim=True)
        if not per_token:
            weights = in_fp8(weights) if mistake == "underflow" else in_fp8(256 * weights) / 256
        output = weights @ (value * value_scale).repeat_interleave(2, 1) / mass
        return output.transpose(1, 2).bfloat16(), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad():
        logits = model(torch.tensor(sequence)[None], use_cache=False).logits[0].float().numpy()
    exact = tracer.exact(sequence, np.arange(len(sequence)))
    bank = logits.reshape(-1, BANKS, BANK_SIZE)[np.arange(len(sequence)), exact.banks]
    assert tracer.bound == error_bound("bfloat16", "auto")
    return (np.abs(bank - bank[:, :1] - exact.logits) / exact.scales).max() / tracer.bound


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "fp8_per_token_head"])
@pytest.mark.parametrize("sequence", [RANDOM, WITH_A_RUN], ids=["random", "run"])
def test_a_sound_fp8_kernel_stays_inside_the_bound_of_bfloat16(kv_cache_dtype, sequence, tmp_path, monkeypatch):
    assert times_bound(kv_cache_dtype, tmp_path, monkeypatch, sequence) < 0.75


@pytest.mark.parametrize(
    ("kv_cache_dtype", "mistake"),
    [
        ("fp8", "never loaded"),
        ("fp8", "the keys' scale"),
        ("fp8", "another layer's scale"),
        ("fp8", "underflow"),
        ("fp8_per_token_head", "another token's scale"),
    ],
)
def test_a_wrong_scale_or_lost_weights_show(kv_cache_dtype, mistake, tmp_path, monkeypatch):
    assert times_bound(kv_cache_dtype, tmp_path, monkeypatch, WITH_A_RUN, mistake) > 1.5


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "fp8_per_token_head"])
@pytest.mark.parametrize("adapter", [None, "a.1"])
def test_the_cache_holds_every_value_exactly(kv_cache_dtype, adapter):
    tracer = adapted(Tracer(mirror(MODEL, "scaled", FULL, kv_cache_dtype=kv_cache_dtype)), adapter)
    for mixer in tracer.mixers:
        values = embedding() @ mixer.value.transpose(0, 2, 1)
        assert (mixer.cached_values(values) == values).all()
