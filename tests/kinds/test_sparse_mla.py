"""Sparse MLA's tracer. test_oracle.py holds it against transformers."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from harness.core.serve_command import ServeCommand, json_flag, settings_of
from harness.engine import tracer_model
from harness.engine.model_layers import layers_of
from harness.engine.tracer_model import tracer_engine
from harness.kinds.base import CannotMirror, ModelLayers, Workers
from harness.kinds.rounding import as_cached
from harness.kinds.sparse_mla import PAST_THE_TOP_K, SparseAttention, SparseMlaLayer
from harness.kinds.tokens import READ_SIZE, VOCABULARY_SIZE, embedding
from harness.tracer.mirror import FULL, INTERPRETED, mirror
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec, spec_from_json
from tests.kinds.seeds import healthy_traces

MODEL = Path(__file__).parents[2] / "benchmarks" / "tracer" / "models" / "shared-indexers"
LARGE = SparseMlaLayer(64, 512, 64, 192, 256, top_k=2048, index_heads=32)
SHARING = replace(LARGE, index_heads=0)
SMALL = SparseMlaLayer(2, 256, 64, 32, 32, top_k=16, index_heads=2)


def in_fp8(rows):
    """Rounds each row under a scale that is a power of two, as the indexer's kernels do. Returns the scales too."""
    scales = 2 ** np.ceil(np.log2(np.abs(rows).max(axis=-1, keepdims=True) / 448))
    return as_cached(rows, "fp8", scales), scales


def test_index_scores_survive_fp8_and_rank_every_token_as_the_oracle_does():
    tracer = Tracer(TracerSpec((SMALL,)))
    indexer = tracer.mixers[0].indexer
    weights = indexer.tensors(tracer.architecture, 2)
    keys = embedding() @ weights["wk.weight"][:, :READ_SIZE].T
    assert not keys.mean(axis=1).any() and (keys.var(axis=1) == 1).all()
    keys, scales = in_fp8(keys * weights["k_norm.weight"])
    assert len(np.unique(scales)) > 1

    queries, _ = in_fp8((weights["wq_b.weight"] @ embedding()[-1]).reshape(2, -1))
    scores = weights["weights_proj.weight"][:, 0] @ np.maximum(queries @ keys.T, 0)
    assert len(np.unique(scores.astype(np.float32))) == VOCABULARY_SIZE
    chosen, _ = indexer.choose(np.arange(VOCABULARY_SIZE), np.array([VOCABULARY_SIZE - 1]))
    assert set(np.flatnonzero(chosen)) == set(np.argsort(scores)[-SMALL.top_k :])


def test_fp8_ds_mla_holds_each_latent_exactly_under_scales_that_differ():
    groups = (embedding() @ Tracer(TracerSpec((SMALL,))).mixers[0].latent.T).reshape(-1, 128)
    scales = np.abs(groups).max(axis=1, keepdims=True) / 448
    assert len(np.unique(scales)) == 3
    assert (as_cached(groups, "fp8", scales) == groups).all()


def test_another_choice_among_tied_copies_is_no_error_and_half_of_the_heads_are_still_judged(monkeypatch):
    tracer = Tracer(TracerSpec((SMALL,)))
    sequence = np.random.RandomState(0).randint(0, 12, 100)
    positions = np.arange(100)
    exact = tracer.exact(sequence, positions)

    def take_the_last_copies(mixer, scores, sequence, positions, first):
        for row, position in enumerate(positions):
            chosen, _ = mixer.indexer.choose(np.append(sequence[:position][::-1], sequence[position]), position[None])
            scores[:, row, :position][:, ~chosen[0, :-1][::-1]] = -np.inf
            scores[:, row, position] += 0 if chosen[0, -1] else -np.inf

    monkeypatch.setattr(SparseAttention, "adjust", take_the_last_copies)
    gaps = np.abs(tracer.exact(sequence, positions).logits - exact.logits)
    assert gaps.max() > 0.1
    assert (gaps / exact.scales).max() < 0.1 * tracer.bound
    assert ((exact.scales[:, 1:] < 10).sum(axis=1) >= 7).all()


def test_a_tracer_keeps_shared_indexers_and_has_contexts_past_its_top_k():
    model = ModelLayers((LARGE, LARGE, *(SHARING, SHARING, SHARING, LARGE) * 4))
    small = mirror(model, "glm", replace(INTERPRETED, layers=2, max_tokens=384))
    assert [(layer.top_k, layer.index_heads) for layer in small.layers] == [(128, 2), (128, 0)]
    assert spec_from_json(small.to_json()) == small
    assert mirror(model, "glm", FULL).layers == (LARGE, LARGE, SHARING, SHARING)
    assert mirror(model, "glm", replace(FULL, workers=Workers(pp=2))).layers == (LARGE, SHARING) * 2
    with pytest.raises(CannotMirror, match="first sparse MLA layer has no indexer"):
        mirror(ModelLayers((SHARING, LARGE)), "glm", FULL)


@pytest.mark.parametrize(
    ("source", "added"), [("", {}), ("indexer_logits_dtype: str", {"indexer_logits_dtype": "float32"})]
)
def test_a_vllm_that_may_round_index_scores_is_told_not_to(source, added, monkeypatch, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config" / "attention.py").write_text(source)
    monkeypatch.setattr(tracer_model, "find_build", lambda *_: SimpleNamespace(folder=tmp_path))
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: ModelLayers((LARGE,)))
    command = ServeCommand("glm", ("--attention-config.sparse_mla_force_mqa", "true"))
    options = json_flag(settings_of(tracer_engine(command).command), "--attention-config")
    assert options == {"sparse_mla_force_mqa": True} | added


def test_a_tracer_keeps_its_own_chat_template(monkeypatch):
    monkeypatch.setattr(tracer_model, "layers_of", lambda *_: ModelLayers((LARGE,)))
    command = tracer_engine(ServeCommand("glm", ("--tokenizer-mode", "deepseek_v32"))).command
    assert settings_of(command)["--tokenizer-mode"] == ("--tokenizer-mode", "hf")


def test_index_keys_in_fp4_are_refused():
    with pytest.raises(CannotMirror, match="index keys are in fp4"):
        tracer_engine(ServeCommand("glm", ("--attention-config.indexer_kv_dtype", "mxfp4")))


@pytest.mark.engine
@pytest.mark.long
def test_layers_with_and_without_an_indexer_are_recognised():
    assert layers_of(str(MODEL)).layers == (LARGE, LARGE, SHARING, SHARING, SHARING, LARGE)


@pytest.mark.engine
@pytest.mark.long
@pytest.mark.parametrize(
    ("overrides", "seeds"), [("cuda_graphs=full_decode_only", 5), ("kv_cache_dtype=fp8_ds_mla", 1)]
)
def test_a_healthy_engine_raises_no_alarm(overrides, seeds, launchers, tmp_path):
    for trace in healthy_traces([f"model={MODEL}", overrides], seeds, launchers, tmp_path):
        assert PAST_THE_TOP_K in trace.coverage.required
