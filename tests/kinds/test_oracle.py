"""The oracle against transformers, which shares no code with it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GlmMoeDsaForCausalLM, MiniMaxM3VLForCausalLM
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate

from harness.kinds.attention import AttentionLayer
from harness.kinds.base import NORM_EPSILON
from harness.kinds.compressed import CompressedLayer
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.kda import LOWEST_LOG_DECAY, OUTPUT_EPSILON, KdaLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.minimax import PageSparseLayer
from harness.kinds.mla import MlaLayer
from harness.kinds.rope import frozen
from harness.kinds.rounding import as_cached
from harness.kinds.short_conv import ShortConvLayer
from harness.kinds.sparse_mla import SparseMlaLayer
from harness.kinds.tokens import BANK_SIZE, BANKS, VOCABULARY_SIZE, next_bank
from harness.tracer.model.checkpoint import write_checkpoint
from harness.tracer.model.errors import Labels, measure_errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec


def rope(**parameters):
    return frozen(sorted(({"rope_theta": 10000.0} | parameters).items()))


ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
DEEPSEEK = {"rope_type": "deepseek_yarn", "mscale": 1.0, "mscale_all_dim": 0.7}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0, 3.0] * 8, **ORIGINAL}
MROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
FULL = AttentionLayer(4, 2, 32, 32)
SLIDING = replace(FULL, window=20)
WIDE = AttentionLayer(4, 1, 128, 128)
SPARSE = SparseMlaLayer(2, 128, 32, 32, 32, top_k=24, index_heads=4)
PAGES = PageSparseLayer(4, 2, 128, 128, top_pages=3, first_pages=0, last_pages=1, page_tokens=8)
INDEXED = CompressedLayer(4, 2, window=20, ratio=4, top_k=8, index_heads=4)
V4_YARN = rope(**YARN | DEEPSEEK | {"mscale": 0, "mscale_all_dim": 0})
LAYERS = {
    "full": (AttentionLayer(9, 3, 64, 64),) * 2,
    "window": (AttentionLayer(4, 2, 32, 32, window=20), FULL),
    "sinks": (AttentionLayer(4, 2, 32, 32, window=20, sinks=True), AttentionLayer(4, 2, 32, 32, sinks=True)),
    "two shapes": (AttentionLayer(4, 1, 48, 32), AttentionLayer(4, 2, 48, 32, window=20, sinks=True)),
    "mla": (MlaLayer(2, 128, 32, 32, 32),) * 2,
    "sparse mla": (SPARSE,) * 2,
    "sparse mla with yarn": (replace(SPARSE, rope=rope(**YARN | DEEPSEEK)),),
    "shared indexers": (SPARSE, replace(SPARSE, index_heads=0), SPARSE),
    "sparse pages": (PAGES, AttentionLayer(4, 2, 128, 128)),
    "compressed": (CompressedLayer(4, 2, 20, ratio=1), INDEXED, CompressedLayer(4, 2, 20, ratio=128)),
    "compressed with yarn": (CompressedLayer(4, 2, 20, ratio=1), replace(INDEXED, rope=V4_YARN)),
    "mamba-2": (Mamba2Layer(4, 16, 32, 1, 4), FULL),
    "delta net": (DeltaNetLayer(2, 4, 32, 32, 4), FULL),
    "kda": (KdaLayer(2, 2, 128, 128, 4), MlaLayer(2, 128, 32, 32, 32)),
    "kda with a bounded decay": (KdaLayer(4, 4, 32, 32, 4, bounded=True), MlaLayer(2, 128, 32, 32, 32)),
    "short convolution": (ShortConvLayer(320, 3), AttentionLayer(5, 1, 64, 64)),
    "shared": (SLIDING, WIDE, replace(SLIDING, reads=0), replace(WIDE, reads=1)),
    "soft cap": (replace(SLIDING, soft_cap=8.0), replace(FULL, soft_cap=8.0)),
    "chunks": (replace(FULL, chunk=32, rope=rope(**LLAMA3)), FULL),
    "alibi": (AttentionLayer(8, 4, 64, 64, alibi="linear"),) * 2,
    "llama 3's rope": (replace(FULL, rope=rope(**LLAMA3)),),
    "yarn": (replace(FULL, sinks=True, window=20, rope=rope(**YARN, truncate=False)),),
    "linear rope": (SLIDING, replace(FULL, rope=rope(rope_type="linear", factor=8.0))),
    "proportional rope": (SLIDING, replace(WIDE, rope=rope(rope_type="proportional", partial_rotary_factor=0.25))),
    "longrope": (replace(FULL, rope=rope(**LONGROPE)),),
    "deepseek's yarn": (MlaLayer(2, 128, 32, 32, 32, rope=rope(**YARN | DEEPSEEK)),),
    "m-rope": (DeltaNetLayer(2, 4, 32, 32, 4), replace(FULL, rope=rope(**MROPE))),
}
TOKENS = 90


def times_bound(tracer, folder, dtype):
    """Eager attention rounds its scores to the dtype, which is the least precise that a healthy kernel gets."""
    # transformers makes MiMo's window one longer than vLLM does.
    window = {"sliding_window": tracer.spec.window} if tracer.spec.window else {}
    # Of transformers' two classes for sparse MLA, only GLM-5's has layers without an indexer.
    shares_indexers = any(layer.index_heads == 0 for layer in tracer.spec.of_kind(SparseMlaLayer))
    loader = GlmMoeDsaForCausalLM if shares_indexers else AutoModelForCausalLM
    renaming = {}
    if PAGES in tracer.spec.layers:  # Only its multimodal class would rename the indexer's weights by itself.
        loader, renaming = MiniMaxM3VLForCausalLM, {"key_mapping": {"index_": "indexer."}}
    model = loader.from_pretrained(folder, dtype=dtype, attn_implementation="eager", **window, **renaming)
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # vLLM gives these norms the config's epsilon, and transformers does not.
            module.variance_epsilon = NORM_EPSILON
        if name.endswith("o_norm"):  # Here it is the other way round.
            module.variance_epsilon = OUTPUT_EPSILON
        if name.endswith("forget_gate") and tracer.spec.layers[0].bounded:  # Only GLM's class has the bound.
            module.__class__ = Glm5NextTextForgetGate
            module.safe_gate_lower_bound = LOWEST_LOG_DECAY
    tokens = max(TOKENS, *(3 * getattr(layer, "ratio", 0) for layer in tracer.spec.layers))
    sequence = np.random.RandomState(0).randint(0, VOCABULARY_SIZE, tokens)
    # transformers' Gemma 4 has a soft cap in its kernel, and no key for it.
    soft_cap = getattr(tracer.spec.layers[0], "soft_cap", None)
    options = {"softcap": soft_cap} if soft_cap else {}
    with torch.no_grad():
        logits = model(torch.tensor(sequence)[None], use_cache=False, **options).logits[0].float().numpy()
    exact = tracer.exact(sequence, np.arange(tokens))
    assert (logits.argsort(axis=1)[:, -BANK_SIZE:] // BANK_SIZE == exact.banks[:, None]).all()
    bank = logits.reshape(tokens, BANKS, BANK_SIZE)[np.arange(tokens), exact.banks]
    return (np.abs(bank - bank[:, :1] - exact.logits) / exact.scales).max() / tracer.bound


@pytest.mark.parametrize("kind", LAYERS)
def test_transformers_gives_the_oracles_logits(kind, tmp_path):
    tracer = Tracer(TracerSpec(LAYERS[kind], "bfloat16"))
    write_checkpoint(tracer, tmp_path)
    assert times_bound(tracer, tmp_path, torch.float32) < 0.06
    assert 0.1 < times_bound(tracer, tmp_path, torch.bfloat16) < 1


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_a_quantised_cache_is_rounded_as_torch_rounds(name, dtype):
    values = np.random.RandomState(0).randn(4000).astype(np.float32) * np.logspace(-4, 2, 4000, dtype=np.float32)
    assert (as_cached(values, name) == torch.tensor(values).to(dtype).float().numpy()).all()


def test_a_steps_logits_do_not_depend_on_which_others_are_checked():
    tracer = Tracer(TracerSpec(LAYERS["window"]))
    sequence = np.random.RandomState(0).randint(0, VOCABULARY_SIZE, 600)
    some = np.array([0, 19, 20, 333, 599])
    of_all = tracer.exact(sequence, np.arange(600)).logits
    np.testing.assert_allclose(tracer.exact(sequence, some).logits, of_all[some], atol=1e-4)


def step_errors(tracer, sequence, logits):
    """Of a server that echoes these logits: the top of a bank's size, and the prompt's own token."""
    tops = {}
    for position, row in enumerate(logits[:-1]):
        listed = [*row.argsort()[-BANK_SIZE:], sequence[position + 1]]
        tops[position] = {f"token_id:{token}": float(row[token] - row.max()) for token in listed}
    return measure_errors(tracer, Labels(""), sequence, len(sequence) + 1, tops).by_step / tracer.bound


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_another_banks_token_is_right_where_a_state_lifts_it_and_wrong_elsewhere(dtype, tmp_path):
    tracer = Tracer(TracerSpec((AttentionLayer(8, 2, 8, 8), Mamba2Layer(4, 32, 128, 2, 4)) * 2, dtype))
    write_checkpoint(tracer, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=getattr(torch, dtype))
    sequence = [token for token in (0, 101, 777, 1500) for _ in range(64)]
    with torch.no_grad():
        logits = model(torch.tensor(sequence)[None], use_cache=False).logits[0].float().numpy()
    top_banks = logits.argsort(axis=1)[:, -BANK_SIZE:] // BANK_SIZE
    lifted = (top_banks != next_bank(np.array(sequence))[:, None]).any(axis=1)[:-1]
    assert 20 < lifted.sum() < len(lifted)
    assert step_errors(tracer, sequence, logits).max() < 1

    assert step_errors(tracer, sequence, 1.2 * logits)[lifted].min() > 1
    assert step_errors(tracer, sequence, np.roll(logits, BANK_SIZE, axis=1)).min() > 1
    lowest_on_top = logits.copy()
    lowest_on_top[np.arange(len(logits)), logits.argmin(axis=1)] = logits.max(axis=1)
    assert step_errors(tracer, sequence, lowest_on_top).min() > 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_steps_after_a_run_of_one_token_stay_far_inside_the_bound(dtype, tmp_path):
    tracer = Tracer(TracerSpec((Mamba2Layer(4, 32, 256, 1, 4),) * 2 + (AttentionLayer(8, 2, 8, 8),) * 2, dtype))
    write_checkpoint(tracer, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=getattr(torch, dtype))
    for token in (0, 777):
        sequence = [token] * 200 + np.random.RandomState(token).randint(VOCABULARY_SIZE, size=56).tolist()
        with torch.no_grad():
            logits = model(torch.tensor(sequence)[None], use_cache=False).logits[0].float().numpy()
        assert step_errors(tracer, sequence, logits).max() < 0.6
