"""DeepSeek-V4's tracer. test_oracle.py holds it against transformers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvharness
from harness.engine.model_layers import layers_of
from harness.kinds.base import CannotSplit, ModelLayers, Workers
from harness.kinds.compressed import ROPE_SIZE, SCALE_GROUP, CompressedLayer
from harness.kinds.rounding import as_cached
from harness.kinds.sparse_mla import PAST_THE_TOP_K
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer.mirror import FULL, INTERPRETED, mirror
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import spec_from_json
from tests.kinds.seeds import healthy_traces

MODEL = Path(__file__).parents[2] / "benchmarks" / "tracer" / "models" / "compressed"
PLAIN = CompressedLayer(128, 16, window=128, ratio=1)
INDEXED = replace(PLAIN, ratio=4, top_k=1024, index_heads=64)
HEAVY = replace(PLAIN, ratio=128)
LAYERS = (HEAVY, INDEXED, PLAIN, HEAVY, INDEXED)
SEQUENCE = np.random.RandomState(0).randint(0, VOCABULARY_SIZE, 544)


@pytest.fixture(scope="module")
def tracer():
    return Tracer(mirror(ModelLayers(LAYERS), "v4", replace(INTERPRETED, layers=2, max_tokens=544)))


def test_a_tracer_keeps_every_ratio_and_divides_among_the_workers(tracer):
    assert {(layer.ratio, layer.top_k) for layer in tracer.spec.layers} == {(128, 0), (4, 32), (1, 0)}
    assert spec_from_json(tracer.spec.to_json()) == tracer.spec
    assert mirror(ModelLayers(LAYERS, max_tokens=32768), "v4", FULL).layers == LAYERS
    split = mirror(ModelLayers(LAYERS), "v4", replace(INTERPRETED, workers=Workers(tp=4)))
    assert {(layer.heads, layer.groups) for layer in split.layers} == {(4, 4)}
    with pytest.raises(CannotSplit, match="16 groups of heads"):
        PLAIN.check_workers(Workers(tp=32))


@pytest.mark.parametrize("layer", [0, 1])
def test_fp8_holds_each_row_exactly_under_scales_that_differ(tracer, layer):
    groups = tracer.mixers[layer].compressor.rows(SEQUENCE)[:, :-ROPE_SIZE].reshape(-1, SCALE_GROUP)
    scales = 2 ** np.ceil(np.log2(np.abs(groups).max(axis=1, keepdims=True) / 448))
    assert len(np.unique(scales)) == 3
    assert (as_cached(groups, "fp8", scales) == groups).all()


def test_any_one_token_of_a_heavily_compressed_row_shows_long_after_it_has_left_the_window(tracer):
    positions = np.arange(400, 544)
    exact = tracer.exact(SEQUENCE, positions)
    of_heavy_layer = tracer.readout_of_column[tracer.columns[exact.banks]] == 0
    for place in (0, 63, 64, 127):
        changed = SEQUENCE.copy()
        changed[place] += 1
        errors = np.abs(tracer.exact(changed, positions).logits - exact.logits) / exact.scales
        assert errors[of_heavy_layer].max() > 3 * tracer.bound


def test_a_step_is_unjudged_only_in_a_layer_whose_top_k_splits_a_tie(tracer):
    positions = np.arange(544)
    assert (tracer.exact(SEQUENCE, positions).variance > 1000).any(axis=1).mean() < 0.02
    exact = tracer.exact(np.zeros(544, int), positions)
    is_unjudged = exact.variance > 1000
    assert is_unjudged[140:, tracer.readout_of_column == 1].all()
    assert not is_unjudged[:, tracer.readout_of_column != 1].any() and not is_unjudged[:128].any()


@pytest.mark.engine
@pytest.mark.long
def test_every_ratio_is_recognised():
    assert layers_of(str(MODEL)) == ModelLayers(LAYERS, max_tokens=32768)


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize("overrides", ["backend=sdpa padding=none", "backend=auto padding=double"])
def test_what_vllm_would_ignore_is_refused(overrides, tmp_path):
    cell = [f"model={MODEL}", "block_size=auto", *overrides.split()]
    kvharness.verify(*cell, runs_dir=tmp_path / "runs", reports_dir=tmp_path / "reports", quiet=True)
    (stored,) = tmp_path.glob("runs/*/cells/*/result.json")
    assert '"unsupported"' in stored.read_text()


@pytest.mark.engine
@pytest.mark.long
def test_a_healthy_engine_raises_no_alarm(launchers, tmp_path):
    for trace in healthy_traces([f"model={MODEL}", "cuda_graphs=on"], 5, launchers, tmp_path):
        assert PAST_THE_TOP_K in trace.coverage.required
