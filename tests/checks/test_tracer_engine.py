"""Checks real engines with their tracers: our kernels, vLLM's under Triton's interpreter, and features."""

import asyncio
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from harness.client.http import Client
from harness.config.grid import expand, literal
from harness.core.cell import Cell
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.sweep.main import run_sweep
from harness.tracer import conditions as c

pytestmark = pytest.mark.engine

CHECKOUT = Path(__file__).parents[2]
MODELS = CHECKOUT / "benchmarks" / "tracer" / "models"
TINY = ("engine.max_model_len=96", "engine.pool_tokens=256", "engine.args='--max-num-seqs 4'", "tracer.layers=1")
SMALL = ("engine.max_model_len=512", "engine.pool_tokens=2048", "engine.args='--max-num-seqs 16'")


@pytest.fixture(scope="module")
def verify(launchers, workspace):
    """Verifies one cell, and returns it with its trace."""
    usual = ["platform=cpu", "backend=sdpa", "block_size=16", "padding=none", "tracer.effort=0.2"]
    usual += [literal("runs_dir", workspace / "runs"), literal("reports_dir", workspace / "reports")]

    def one_cell(*overrides, model="two-heads"):
        grid = expand([*overrides, literal("model", MODELS / model)], verify=True, implied=usual)
        (cell,) = run_sweep(grid, Console(file=io.StringIO()), launchers).cells
        return cell, cell.tracer.trace

    return one_cell


def assert_passes_with(cell, trace, *conditions):
    assert (cell.verdict.status, cell.verdict.detectors) == ("pass", ("tracer",)), cell.verdict.reason
    assert [each for each in conditions if not trace.coverage.counts[each]] == []


WINDOW = (*SMALL, "window=120", "window_layers=alternate", "padding=align")


def test_a_healthy_cell_passes_and_the_scheduler_confirms_its_conditions(verify):
    assert_passes_with(*verify(*WINDOW), c.PREEMPTED, c.RECYCLED, c.LAST_BLOCK, c.LATER_CHUNK, c.WIDEST)


@pytest.fixture(scope="module")
def broken(verify):
    return verify(*WINDOW, "fault=window-span", "name=broken")


def test_a_fault_is_placed_in_the_layers_that_have_it(broken):
    cell, trace = broken
    assert cell.verdict.status == "regression"
    assert trace.largest_error > 5 * trace.bound
    assert (trace.fault.layers, trace.fault.mistake) == ((1, 3), "window edge")


@pytest.mark.long
def test_the_replay_script_starts_the_server_and_follows_the_fault(broken):
    cell, _ = broken
    script = cell.tracer_folder.replay / "replay.py"
    assert subprocess.run([sys.executable, script]).returncode == 1
    case = script.with_name("case.json")
    case.write_text(case.read_text().replace('"window-span"', '""'))
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_padded_splits_beside_window_layers_are_refused_with_the_reason(verify):
    cell, _ = verify(*WINDOW, "backend=paged", "block_size=32")
    assert cell.verdict.status == "unsupported"
    assert "split" in cell.verdict.reason


@pytest.mark.long
def test_a_large_pool_is_narrowed_and_still_used_to_its_last_block(verify):
    cell, trace = verify("engine.max_model_len=512", "engine.pool_tokens=1000000", "tracer.layers=1")
    assert_passes_with(cell, trace, c.HIGH_IDS, c.LAST_BLOCK, c.EVICTED, c.PREEMPTED)
    assert any("The scheduler was given" in note for note in trace.notes)


def test_triton_attn_is_right_on_padded_pages(verify):
    cell, trace = verify(*TINY, "backend=TRITON_ATTN", "padding=align")
    assert_passes_with(cell, trace)
    assert {"kernel_unified_attention", "reduce_segments"} <= set(trace.interpreted)


def test_a_triton_backend_of_your_own_is_interpreted(verify):
    cell, trace = verify(
        *TINY, "backend=tests.tracer.triton_backend.Backend", literal("engine.env.PYTHONPATH", CHECKOUT)
    )
    assert_passes_with(cell, trace)
    assert "store_rows" in trace.interpreted


@pytest.mark.long
def test_the_founding_fault_breaks_the_attention_layer_of_a_tiny_qwen3_next(verify):
    faulty = ("backend=paged", "block_size=auto", "fault=kernel-block-size")
    cell, trace = verify("engine.args='--max-num-seqs 4'", *faulty, model="delta-net")
    assert cell.verdict.status == "regression"
    assert 1 in trace.fault.layers


def test_rocm_attns_window_is_one_short(verify):
    cell, _ = verify(*TINY, "backend=ROCM_ATTN", "window=32", "block_size=48")
    assert cell.verdict.status == "regression"
    assert "a window of 31" in cell.verdict.reason


def test_drafts_and_offloading_are_right_under_their_own_conditions(verify):
    checked = verify(*SMALL, "speculation=ngram", "kv_connector=OffloadingConnector")
    assert_passes_with(*checked, c.ALL_ACCEPTED, c.SOME_ACCEPTED, c.ALL_REJECTED, c.LOADED)


def test_the_prefix_cache_mistakes_a_swapped_adapter_for_the_old_one(verify):
    cell, _ = verify(*SMALL, "lora=on")
    assert cell.verdict.status == "regression"
    assert "after its adapter was swapped" in cell.verdict.reason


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
