"""Kimi delta attention's tracer. test_oracle.py holds it against transformers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.edits.caches import KIMI_K3_FIX
from benchmarks.edits.drafts import DELTA_NET_FIX
from benchmarks.edits.edit import write_edited_vllm
from harness.engine.model_layers import layers_of
from harness.kinds.base import CannotMirror, ModelLayers, Workers
from harness.kinds.kda import KdaLayer
from harness.kinds.mla import MlaLayer
from harness.kinds.tokens import embedding
from harness.plugin.cpu import kimi_ops
from harness.tracer.mirror import FULL, INTERPRETED, mirror
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec, spec_from_json
from tests.kinds.seeds import healthy_traces

MODELS = Path(__file__).parents[2] / "benchmarks" / "tracer" / "models"
SMALL = KdaLayer(2, 2, 64, 64, 4)
MLA = MlaLayer(2, 512, 64, 128, 128)


@pytest.mark.parametrize("bounded", [False, True])
def test_every_head_has_slow_and_fast_channels_whose_decay_depends_on_the_token(bounded):
    mixer = Tracer(TracerSpec((replace(SMALL, bounded=bounded), MLA))).mixers[0]
    memories = -1 / np.log(mixer.decays(embedding())[..., 0])
    usual = np.median(memories, axis=0)
    assert (usual.min(axis=1) < 5).all() and (usual.max(axis=1) > 100).all()
    assert (memories.std(axis=0) > usual / 10).all()


def test_a_tracer_keeps_the_gate_and_divides_among_the_workers():
    large = KdaLayer(96, 96, 128, 128, 4, full_rank_gate=True, bounded=True)
    model = ModelLayers((large, large, large, replace(MLA, heads=96)) * 3)
    assert mirror(model, "k3", FULL).layers[0] == large
    small = mirror(model, "k3", replace(INTERPRETED, layers=2, workers=Workers(tp=4)))
    assert small.layers == (replace(large, key_heads=4, heads=4), replace(MLA, heads=4))
    assert spec_from_json(small.to_json()) == small
    with pytest.raises(CannotMirror, match="it has no MLA layers"):
        mirror(ModelLayers((large,)), "k3", FULL)


def test_the_stand_ins_write_through_a_padded_page_and_skip_a_batchs_padding():
    latents, shared, own = torch.randn(3, 8), torch.randn(3, 2), torch.randn(3, 2, 4)
    slots = torch.tensor([5, -1, 2])
    prefilled, decoded = torch.zeros(2, 2, 5, 10)
    keys, queries = torch.empty(3, 2, 6), torch.empty(3, 2, 8)
    kimi_ops.fused_kimi_k3_mla_key_concat_kv_cache_insert(
        None, own, shared, latents, keys, prefilled[:, :4], slots, 4, None, None
    )
    kimi_ops.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
        own, -own, latents, shared, queries, decoded[:, :4], slots, 4, None, None
    )
    expected = torch.zeros(2, 5, 10)
    expected[1, 1], _, expected[0, 2] = torch.hstack((latents, shared))
    assert prefilled.equal(expected) and decoded.equal(expected)
    assert keys[:, 1].equal(torch.hstack((own[:, 1], shared)))
    assert queries.equal(torch.dstack((own, -own)))


@pytest.mark.engine
@pytest.mark.long
def test_both_of_vllms_classes_are_recognised():
    assert layers_of(str(MODELS / "kda")).layers == (SMALL, MLA)
    assert layers_of(str(MODELS / "bounded-kda")).layers == (replace(SMALL, full_rank_gate=True, bounded=True), MLA)


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize(("model", "seeds"), [("bounded-kda", 5), ("kda", 1)])
def test_an_engine_raises_no_alarm_once_prompts_of_one_token_are_mended(model, seeds, launchers, tmp_path):
    write_edited_vllm(DELTA_NET_FIX if model == "kda" else KIMI_K3_FIX, tmp_path / "fixed")
    cell = [f"model={MODELS / model}", "engine.max_model_len=256", f"engine.env.PYTHONPATH={tmp_path / 'fixed'}"]
    healthy_traces([*cell, "cuda_graphs=piecewise"], seeds, launchers, tmp_path)
