"""vLLM's own kernels under Triton's interpreter, and the features that bring their own conditions."""

import asyncio
import json

import pytest

from benchmarks.tracer.injected.base import MODELS
from benchmarks.tracer.injected.catalogue import CHECKOUT
from harness.api.verify import as_sweep
from harness.client.http import Client
from harness.config.grid import literal
from harness.core.cell import Cell
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.report.status import status_json

pytestmark = pytest.mark.engine

TWO_HEADS = literal("model", MODELS / "two-heads")  # The tiny model's heads are too small for these kernels.
TINY = ("dtype=bfloat16", "engine.max_model_len=96", "engine.pool_tokens=256", "engine.args='--max-num-seqs 4'")
SMALL = ("dtype=bfloat16", "engine.max_model_len=512", "engine.pool_tokens=2048", "engine.args='--max-num-seqs 16'")


@pytest.fixture
def verify(sweep):
    def one_cell(*overrides):
        (cell,) = json.loads(status_json(sweep(*as_sweep(*overrides))))["cells"]
        return cell

    return one_cell


def test_triton_attn_is_right_on_padded_pages_in_bfloat16(verify):
    cell = verify(*TINY, TWO_HEADS, "backend=TRITON_ATTN", "padding=align", "tracer.layers=1")
    assert cell["status"] == "pass", cell["reason"]
    assert {"kernel_unified_attention", "reduce_segments"} <= set(cell["tracer"]["interpreted"])


@pytest.mark.long
def test_a_triton_backend_of_your_own_is_interpreted(verify):
    own = ("backend=tests.tracer.triton_backend.Backend", literal("engine.env.PYTHONPATH", CHECKOUT))
    cell = verify(*TINY, TWO_HEADS, *own, "tracer.layers=1")
    assert cell["status"] == "pass", cell["reason"]
    assert "store_rows" in cell["tracer"]["interpreted"]


@pytest.mark.long
def test_the_founding_fault_breaks_the_attention_layer_of_a_tiny_qwen3_next(verify):
    model = literal("model", MODELS / "delta-net")
    few_requests = ("engine.args='--max-num-seqs 4'", "tracer.effort=0.2")
    cell = verify(model, *few_requests, "backend=paged", "block_size=auto", "fault=kernel-block-size")
    assert cell["status"] == "regression"
    assert 1 in cell["tracer"]["fault"]["layers"]


@pytest.mark.long
def test_rocm_attns_window_is_one_short(verify):
    cell = verify(TWO_HEADS, "backend=ROCM_ATTN", "window=32", "block_size=48")
    assert cell["status"] == "regression"
    assert "a window of 31" in cell["reason"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("feature", "conditions"),
    [
        ("speculation=ngram", ["all drafts accepted", "some drafts accepted", "all drafts rejected"]),
        ("kv_connector=OffloadingConnector", ["blocks loaded by a connector"]),
    ],
)
def test_a_feature_is_right_under_its_own_conditions(verify, feature, conditions):
    cell = verify(*SMALL, feature)
    assert cell["status"] == "pass", cell["reason"]
    assert all(cell["tracer"]["conditions"][condition] for condition in conditions)


@pytest.mark.long
def test_the_prefix_cache_mistakes_a_swapped_adapter_for_the_old_one(verify):
    cell = verify(*SMALL, "lora=on")
    assert cell["status"] == "regression"
    assert "after its adapter was swapped" in cell["reason"]


@pytest.mark.long
def test_drafts_and_a_seeded_temperature_on_a_chunked_prompt_do_not_kill_the_server(launchers, tiny_model, tmp_path):
    cell = Cell(
        str(tiny_model), "cpu", "gsm8k", dtype="float32", max_model_len=256, chunk_tokens=32, speculation="ngram"
    )
    with serve(serve_command(cell), launchers, tmp_path / "log", Timeouts()) as server:

        async def answer(temperature):
            body = {"model": server.endpoint.model, "prompt": "one two three " * 30, "max_tokens": 8, "seed": 1}
            async with Client(server.endpoint) as client:
                reply = await client.fetch("/v1/completions", body | {"temperature": temperature})
            return json.loads(reply)["choices"][0]["text"]

        greedy, sampled, again = (asyncio.run(answer(temperature)) for temperature in (0, 1, 1))
    assert greedy != sampled == again
