"""The tracer of MiniMax-M3's sparse pages. test_oracle.py holds it against transformers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.engine.model_layers import layers_of
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotMirror, ModelLayers
from harness.kinds.minimax import PageSparseLayer
from harness.kinds.rounding import as_cached
from harness.kinds.sparse_mla import PAST_THE_TOP_K
from harness.plugin.cpu import minimax_ops
from harness.tracer.mirror import FULL, INTERPRETED, mirror
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec, spec_from_json
from tests.kinds.seeds import healthy_traces

MODEL = Path(__file__).parents[2] / "benchmarks" / "tracer" / "models" / "sparse-pages"
DENSE = AttentionLayer(4, 2, 128, 128)
SPARSE = PageSparseLayer(4, 2, 128, 128, top_pages=4, first_pages=0, last_pages=1)


def test_a_query_reads_its_first_and_last_page_and_the_best_of_the_others():
    mixer = Tracer(TracerSpec((replace(SPARSE, top_pages=3, first_pages=1, page_tokens=8),))).mixers[0]
    sequence = np.random.RandomState(0).permutation(2048)[:45]
    scores = np.zeros((4, 1, 45))
    mixer.adjust(scores, sequence, np.array([44]), 0)

    queries = mixer.index_query @ mixer.inputs[sequence[-1]]
    keys = mixer.inputs[sequence] @ mixer.index_key.T
    assert (as_cached(queries, "fp8") == queries).all()
    best_pages = 1 + (queries @ keys[8:40].T).argmax(axis=1) // 8
    for head in range(4):
        assert set(np.flatnonzero(scores[head, 0] == 0) // 8) == {0, best_pages[head // 2], 5}


def test_only_a_choice_between_pages_with_the_same_best_token_goes_unjudged():
    tracer = Tracer(TracerSpec((replace(SPARSE, top_pages=2, page_tokens=8),)))
    distinct = np.random.RandomState(0).permutation(2048)[:24]
    assert tracer.exact(distinct, np.arange(24)).scales.max() < 10
    scales = tracer.exact(np.tile(distinct[:8], 3), np.arange(24)).scales[:, 1:]
    assert scales[:16].max() < 10 < scales[16:].min()


def test_a_tracer_leaves_the_indexer_a_choice():
    model = ModelLayers((DENSE,) * 3 + (replace(SPARSE, top_pages=16, first_pages=1),) * 57)
    small = mirror(model, "m3", replace(INTERPRETED, layers=2, max_tokens=384))
    assert small.layers == (DENSE, replace(SPARSE, top_pages=2))
    assert "1 of 2 pages that are always read" in small.shrunk
    assert spec_from_json(small.to_json()) == small
    assert mirror(model, "m3", FULL).layers == model.layers[1:5]
    with pytest.raises(CannotMirror, match="pages of 64 tokens"):
        mirror(ModelLayers((replace(SPARSE, page_tokens=64),)), "m3", FULL)


def test_the_stand_in_norms_rotates_and_writes_both_caches():
    projected = torch.randn(3, 7 * 128)  # Two queries, and then a key, a value, two index queries and an index key.
    heads = projected.view(3, 7, 128).clone()
    weights = torch.randn(4, 128)
    angles = torch.rand(9, 32)
    positions, slots, index_slots = torch.tensor([[8, 0, 3], [5, -1, 2], [0, -1, 7]])
    cache, index_cache = torch.zeros(2, 1, 5, 256), torch.zeros(2, 5, 128)
    queries, index_queries = torch.empty(2, 3, 256)
    minimax_ops.fused_minimax_m3_qknorm_rope_kv_insert(
        *(projected, *weights[:2], torch.hstack((angles.cos(), angles.sin())), positions, 2, 1, 64, 0.0),
        *(*weights[2:], 2, slots, index_slots, cache[:, :, :4], index_cache[:, :4], 4, queries, index_queries, "auto"),
    )

    normed = heads / heads.square().mean(-1, keepdim=True).sqrt() * (1 + weights[[0, 0, 1, 1, 2, 2, 3]])
    turned = torch.complex(normed[..., :32], normed[..., 32:64]) * torch.exp(1j * angles[positions, None])
    expected = torch.cat((turned.real, turned.imag, normed[..., 64:]), dim=-1)
    torch.testing.assert_close(queries, expected[:, :2].flatten(1))
    torch.testing.assert_close(index_queries, expected[:, 4:6].flatten(1))
    torch.testing.assert_close(cache[[1, 0], 0, [1, 2]], torch.hstack((expected[:, 2], heads[:, 3]))[[0, 2]])
    torch.testing.assert_close(index_cache[[0, 1], [0, 3]], expected[[0, 2], 6])
    assert cache.any(dim=-1).sum() == index_cache.any(dim=-1).sum() == 2


@pytest.mark.engine
@pytest.mark.long
def test_the_layers_are_recognised_and_an_architecture_that_vllm_lacks_is_named(tmp_path):
    model = layers_of(str(MODEL))
    assert (model.layers, model.not_mirrored) == ((DENSE, SPARSE), ())

    flat = json.loads((MODEL / "config.json").read_text())["text_config"]
    flat |= {"architectures": ["OtherForCausalLM"], "model_type": "minimax_m3", "vocab_size": 64}
    flat |= {"hidden_act": "swigluoai", "dense_intermediate_size": 16, "partial_rotary_factor": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    model = layers_of(str(tmp_path))
    assert model.layers == (DENSE, SPARSE)
    assert "vLLM lacks it, so MiniMaxM3SparseForCausalLM was built" in model.not_mirrored[0]


@pytest.mark.engine
@pytest.mark.long
def test_a_healthy_engine_raises_no_alarm(launchers, tmp_path):
    config = json.loads((MODEL / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 1, "moe_layer_freq": [0]}
    config["text_config"]["sparse_attention_config"]["sparse_attention_freq"] = [1]
    (tmp_path / "config.json").write_text(json.dumps(config))
    cell = [f"model={tmp_path}", "engine.max_model_len=300", "cuda_graphs=full_decode_only"]
    for trace in healthy_traces(cell, 5, launchers, tmp_path):
        assert PAST_THE_TOP_K in trace.coverage.required
