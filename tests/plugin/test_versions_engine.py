"""The plugin in another vLLM. Skipped unless OTHER_ENGINE_PYTHON names that vLLM's Python."""

import os
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from harness.config.grid import literal, trigger_overrides
from harness.core.cell import Cell
from harness.core.faults import FAULTS
from harness.engine.command import serve_command
from harness.plugin import settings
from tests.plugin import test_hybrid_engine as hybrid
from tests.plugin.test_vllm_contract import PARSE

PYTHON = os.getenv("OTHER_ENGINE_PYTHON")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="OTHER_ENGINE_PYTHON is not set")]

GPU_HOOKS = """
from itertools import product
from types import SimpleNamespace
import torch
from vllm.config import CacheConfig
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout
from vllm.v1.worker import utils
from vllm.v1.worker.gpu import attn_utils
from harness.kv.geometry import LAYOUTS, PADDINGS, Unsupported, padded_bytes
from harness.plugin import allocator
from harness.plugin import worker

def placed(function, *arguments, **options):
    views = function(*arguments, **options).items()
    return {k: (v.shape, v.storage_offset(), [s for s, n in zip(v.stride(), v.shape) if n > 1]) for k, v in views}

allocator.install()
assert attn_utils.allocate_kv_cache is not utils.allocate_kv_cache
assert "fixed size" in worker.KvWorker.extensible_kv_cache_unsupported_reason(None)
compared = 0
for layout, padding, split, heads in product(LAYOUTS, PADDINGS, (1, 2, 4), (1, 3)):
    shape = {"block_size": 16 * split, "num_kv_heads": heads, "head_size": 8, "dtype": torch.bfloat16}
    if padding != "none":
        shape["page_size_padded"] = padded_bytes(AttentionSpec(**shape).page_size_bytes, padding)
    full = FullAttentionManager.layer_config(AttentionSpec(**shape))
    window = SlidingWindowManager.layer_config(AttentionSpec(**shape), sliding_window=32)
    groups = [allocator.version.group_of(layers) for layers in ({"a": full, "b": full}, {"c": window})]
    cache = CacheConfig()
    cache.kv_cache_layout = layout
    config = SimpleNamespace(cache_config=cache, attention_config=SimpleNamespace(hisparse_config=None))
    try:
        arguments = (get_kv_cache_config_from_groups(config, groups, 5), "cpu", KVCacheLayout[layout], [16, 16])
        expected = placed(utils.allocate_kv_cache, *arguments)
    except (AssertionError, ValueError):
        continue
    assert placed(attn_utils.allocate_kv_cache, *arguments, allocate=None) == expected, (layout, padding, split, heads)
    compared += 1
assert compared > 50, compared
"""


@pytest.fixture(scope="module")
def other(sweep):
    return partial(sweep, literal("engine.python", PYTHON))


def test_the_gpu_runner_gets_stock_views_and_gpu_command_lines_parse(launchers):
    cell = Cell("model", "gpu", "gsm8k", backend="FLASHINFER", block_size=48, allocator="integrated", python=PYTHON)
    command = serve_command(replace(cell, window=64, tp=2, kv_cache_dtype="fp8", chunk_tokens=512, fault="early-free"))
    env = launchers.environment(command) | {settings.PLATFORM: "cpu", settings.FAULT: ""}
    line = "\t".join([cell.model, *command.args, "--worker-extension-cls", settings.PROBE])
    run = subprocess.run([PYTHON, "-c", GPU_HOOKS + PARSE], input=line, env=env, text=True, capture_output=True)
    assert run.stdout.splitlines()[-1:] == ["1"], run.stderr


def test_padded_split_pages_match_transformers_under_both_allocators(other):
    axes = ("backend=paged", "block_size=128", "padding=align", "allocator=integrated,stock")
    cells = other("name=other", *axes, "transformers_reference=true").cells
    comparisons = [cell.verdict.comparisons[0] for cell in cells]
    assert comparisons[0].reference == "transformers"
    assert sum(each.divergence.peak_nats for each in comparisons) < 1e-3
    ours, stock = (cell.result.evidence.geometry.attention for cell in cells[1:])
    assert ours == stock
    assert ours.view_strides_bytes[0] * 8 == ours.padded_page_bytes > ours.page_bytes


@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_is_caught(other, fault):
    _, cell = other("name=other-faults", *trigger_overrides(fault, "cpu"), f"fault={fault}").cells
    assert cell.verdict.status == "regression", cell.verdict.reason


@pytest.mark.parametrize(
    "case",
    [
        (hybrid.GRANITE, "stock", None, "paged", True),
        (hybrid.GRANITE, "least-waste", None, "paged", True),
        (hybrid.FALCON, "aggregate", None, "paged", True),
        (hybrid.FALCON, "manual", 80, "sdpa", False),
    ],
    ids=lambda case: case[1],
)
def test_block_policies_match_transformers_and_the_plan(launchers, tmp_path, monkeypatch, case):
    def cell_of(model, policy, *args, own=hybrid.cell_of, **axes):
        step = ["--block-size=16"] if policy == "stock" else []  # vLLM's rule steps by its default block.
        return own(model, policy, *args, *step, python=PYTHON, **axes)

    monkeypatch.setattr(hybrid, "cell_of", cell_of)
    hybrid.test_logits_match_transformers_and_memory_matches_the_plan(launchers, tmp_path, *case)
