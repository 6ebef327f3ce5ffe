"""Each kind's tracer in a real vLLM on the CPU platform."""

import json
from pathlib import Path

import pytest

import kvharness
from harness.kinds.base import OnCpu
from tests.kinds.seeds import healthy_traces

MODELS = Path(__file__).parents[2] / "benchmarks" / "tracer" / "models"
SMALL = ("block_size=auto", "padding=none", "engine.max_model_len=512", "tracer.effort=0.2")
pytestmark = [pytest.mark.engine, pytest.mark.long]


def verify(folder, *overrides):
    return kvharness.verify(*SMALL, *overrides, runs_dir=folder / "runs", reports_dir=folder / "reports", quiet=True)


@pytest.mark.parametrize("model", ["shared", "soft-cap", "chunks", "alibi", "yarn", "short-conv"])
def test_a_healthy_engine_raises_no_alarm(model, launchers, tmp_path):
    allowed = OnCpu.max_tokens if model == "short-conv" else 512  # The convolution's kernels are interpreted.
    for trace in healthy_traces([f"model={MODELS / model}", "engine.max_model_len=512"], 5, launchers, tmp_path):
        assert trace.longest_context > allowed - 12


@pytest.mark.parametrize(
    ("override", "condition"),
    [
        ("kv_cache_dtype=fp8", "many copies of one token in an fp8 cache"),
        (f"model={MODELS / 'soft-cap'}", "scores far past the soft cap"),
    ],
)
def test_a_bug_of_vllm_0_30_shows_under_its_own_condition(override, condition, tmp_path):
    result = verify(tmp_path, "backend=TRITON_ATTN", override)
    assert result.status == "regression"
    (stored,) = tmp_path.glob("runs/*/cells/*/result.json")
    assert condition in json.loads(stored.read_text())["result"]["trace"]["fault"]["conditions"]
