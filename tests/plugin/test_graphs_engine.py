"""Runs real engines under emulated graphs."""

import io
import shlex

import pytest
from rich.console import Console

from benchmarks.edits.catalogue import EDITS
from benchmarks.edits.edit import write_edited_vllm
from benchmarks.edits.graphs import AS_DEPLOYED
from benchmarks.results import ROOT
from harness.config.grid import expand, literal
from harness.report.cells import emulated_graphs
from harness.sweep.main import run_sweep

pytestmark = pytest.mark.engine

SMALL = "engine.max_model_len=96 engine.pool_tokens=512 flags.max-num-seqs=10 tracer.layers=1 tracer.effort=0.2"
OWN_BACKEND = """
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

class Impl(TritonAttentionImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs):
        if attn_metadata is not None:
            attn_metadata.max_seq_len = int(attn_metadata.seq_lens.max())
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)

class ReadsOnTheHost(TritonAttentionBackend):
    get_impl_cls = staticmethod(lambda: Impl)
"""


@pytest.fixture
def verify(launchers, tmp_path):
    def one_cell(overrides, code=None):
        lines = ["platform=cpu", literal("model", ROOT / "benchmarks/tracer/models/two-heads")]
        lines += [literal("runs_dir", tmp_path / "runs"), literal("reports_dir", tmp_path / "reports")]
        lines += shlex.split(f"{SMALL} {overrides}")
        if code:
            lines.append(literal("engine.env.PYTHONPATH", code))
        (cell,) = run_sweep(expand(lines, verify=True), Console(file=io.StringIO()), launchers).cells
        return cell

    return one_cell


def assert_passes_with_graphs(cell):
    assert cell.verdict.status == "pass", cell.verdict.reason
    assert cell.tracer.activity.graph_replays > 0
    assert emulated_graphs(cell)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 10))])
def test_a_cell_that_is_configured_as_a_gpu_server_passes(verify, seed):
    assert_passes_with_graphs(verify(f"{AS_DEPLOYED} tracer.seed={seed}"))


@pytest.mark.long
@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_a_torch_backend_passes_under_piecewise_graphs(verify, runner):
    assert_passes_with_graphs(verify(f"backend=sdpa runner={runner} cuda_graphs=piecewise block_size=16 padding=none"))


@pytest.mark.long
def test_a_backend_of_your_own_may_read_on_the_host_only_between_graphs(verify, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "mine.py").write_text(OWN_BACKEND)
    cell = "backend=mine.ReadsOnTheHost runner=v2 block_size=16 padding=none"
    assert_passes_with_graphs(verify(f"{cell} cuda_graphs=piecewise", tmp_path / "code"))
    full = verify(f"{cell} cuda_graphs=full_decode_only", tmp_path / "code")
    assert full.verdict.status == "error"
    assert "CUDA forbids during a graph's capture" in full.verdict.reason


@pytest.mark.long
@pytest.mark.parametrize("name", ["padded-tokens-keep-old-slots", "graph-reads-stale-lengths"])
def test_a_bug_that_only_graphs_show_is_caught(verify, tmp_path, name):
    write_edited_vllm(EDITS[name], tmp_path / "code")
    assert verify(EDITS[name].overrides, tmp_path / "code").verdict.status == "regression"
