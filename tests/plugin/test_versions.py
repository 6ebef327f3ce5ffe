"""An engine of a version that the plugin does not know, and the stand-ins for the ops of vLLM 0.35."""

import ast
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter

from harness.core.cell import Cell
from harness.core.evidence import Geometry
from harness.engine import inspection, refusals
from harness.engine.build import PACKAGE, Build
from harness.engine.command import serve_command
from harness.kv.geometry import Page, Stack, Unsupported, derive
from harness.plugin import settings
from harness.plugin.counters import Counters
from harness.plugin.cpu import batch_ops, sampler_ops

UNKNOWN = Build(Path(), {"vllm": "0.32.0"})
STOCK = Cell("model", "gpu", "gsm8k", backend="FLASH_ATTN", block_size=32)

# What vLLM does with our code under allocator=stock, in a vLLM that holds nothing but its version.
UNKNOWN_ENGINE = """
import json, sys
from types import SimpleNamespace as Bag
sys.modules["vllm"] = Bag(__version__="0.99.0")
sys.modules["torch"] = Bag(__version__="3.0", Tensor=bytes)
from harness.plugin import entry
from harness.plugin import probe

class Worker(probe.Probe):
    def execute_model(self, step):
        return step

assert (entry.platform(), entry.general()) == (None, None)
blank, partial = Worker(), Worker()
group = Bag(layer_names=["a"], kv_cache_spec=Bag(block_size=32))
partial.model_runner = Bag(kv_cache_config=Bag(num_blocks=9, kv_cache_groups=[group]))
partial.vllm_config = Bag(cache_config=Bag(kv_cache_layout=object()))
replies = [
    [worker.kvharness_geometry(), worker.kvharness_counters(), worker.execute_model("new"), worker.kvharness_counters()]
    for worker in (blank, partial)
]
print(json.dumps([replies, sorted(name for name in sys.modules if name.startswith("harness."))]))
"""


@pytest.fixture
def with_gpu(monkeypatch):
    monkeypatch.setattr(refusals, "gpus", lambda: ("H100",))


@pytest.mark.parametrize(
    ("axes", "way_out"),
    [
        ({"allocator": "integrated"}, "with allocator=stock this cell runs"),
        ({"padding": "align", "fault": "early-free"}, "with padding=none fault=none this cell runs"),
        ({"block_policy": "aggregate"}, "with block_policy=stock this cell runs"),
        ({"platform": "cpu", "backend": "sdpa"}, "runs on a GPU with allocator=stock"),
    ],
)
def test_an_unknown_version_is_refused_with_the_way_out(with_gpu, axes, way_out):
    cell = replace(STOCK, **axes)
    reason = refusals.refusal_before_launch(cell, UNKNOWN)
    assert "not 0.32.0" in reason
    assert way_out in reason
    assert refusals.refusal_before_launch(replace(cell, env={settings.TRY_ANY_VLLM: "1"}), UNKNOWN) is None
    assert refusals.refusal_before_launch(cell, Build(Path(), {"vllm": "0.35.1.dev7+g1a2b3c"})) is None
    assert refusals.refusal_before_launch(cell, Build(Path(), {"vllm": "0.99.0"})) is None


def test_an_unknown_version_runs_stock_on_a_gpu_without_code_of_any_version(with_gpu):
    command = serve_command(STOCK)
    assert refusals.refusal_before_launch(STOCK, UNKNOWN) is None
    assert not any("harness" in word for word in command.args)
    run = subprocess.run(
        [sys.executable, "-c", UNKNOWN_ENGINE], env=command.env, cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    (blank, partial), modules = json.loads(run.stdout)
    names = ("", ".activity", ".counters", ".entry", ".probe", ".settings", ".steps", ".transfers")
    of_plugin = [f"harness.plugin{name}" for name in names]
    assert modules == of_plugin
    assert (blank[1:], partial[1]["blocks_taken"], partial[2:]) == ([{}, "new", {}], 0, ["new", {}])
    for facts in (blank[0], partial[0]):
        geometry = TypeAdapter(Geometry).validate_python(facts)
        assert (geometry.vllm_version, inspection.mismatches(STOCK, geometry)) == ("0.99.0", [])
    assert geometry.block_tokens == 32


def test_counters_read_a_scheduler_that_lists_no_resumed_requests():
    counters = Counters(blocks=9, block_tokens=4, window_tokens=None)
    cached = SimpleNamespace(req_ids=["a"], new_block_ids=[([8],)], num_computed_tokens=[3])
    counters.observe(
        SimpleNamespace(
            finished_req_ids=(), scheduled_new_reqs=[], scheduled_cached_reqs=cached, num_scheduled_tokens={"a": 1}
        )
    )
    assert counters.snapshot()["last_block_fills"] == 1


def test_every_adapter_has_the_same_names():
    def names(adapter):
        tree = ast.parse(adapter.read_text())
        found = [n.targets[0].id if isinstance(n, ast.Assign) else getattr(n, "name", "_") for n in tree.body]
        return {name for name in found if not name.startswith("_")}

    first, *others = map(names, (PACKAGE / "plugin" / "versions").glob("v*.py"))
    assert "Worker" in first
    assert others == [first] * len(others)


def test_spread_padding_gives_each_kernel_block_its_share():
    page = Page(2, 64, 32, padded_bytes=8192, kernel_blocks=4, spread_padding=True)
    pool = derive([[Stack(("a", "b"), page)]], "LBHNC", 4 * 8192)
    assert (pool.blocks, pool.views["a"].strides_bytes[0], pool.views["b"].offset_bytes) == (2, 2048, 2 * 8192)
    with pytest.raises(Unsupported, match=r"does not divide into 3.*block_size=16"):
        Page(2, 48, 32, padded_bytes=4096, kernel_blocks=3, spread_padding=True)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_one_step_of_a_batch_that_decodes_and_prefills():
    """Request 2 decodes its fourth token. Request 0 is in the second chunk of five prompt tokens."""
    slots, starts = torch.tensor([2, 0]), ints(0, 1, 3)
    tokens = ints([10, 11, 12, 13, 14], [0] * 5, [20, 21, 22, 23, 0])
    prefill, computed, total, last = ints(5, 0, 3), ints(1, 0, 3), ints(5, 0, 4), torch.tensor([[0], [0], [23]])
    input_ids, lengths = ints(9, 9, 9), ints(9, 9, 9)
    positions, mapping = torch.zeros(3, dtype=torch.int64), torch.zeros(4, dtype=torch.int64)
    table, gathered = ints([4, 5, 9], [0, 0, 0], [6, 7, 9]), torch.ones(3, 3, dtype=torch.int32)

    batch_ops.prepare_prefill_inputs_cpu(input_ids, None, slots, starts, tokens, prefill, computed)
    batch_ops.prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths)
    ends = batch_ops.combine_sampled_and_draft_tokens_cpu(input_ids, slots, last, starts, lengths, prefill)
    batch_ops.gather_block_table_cpu(table, gathered, slots, ints(2, 0, 2), 3)
    batch_ops.compute_slot_mapping_cpu(table, mapping, slots, starts, positions, 2, True, -1)
    assert [t.tolist() for t in (input_ids, positions, lengths, ends)] == [[23, 11, 12], [3, 1, 2], [4, 3, 0], [0, 2]]
    assert (gathered.tolist(), mapping.tolist()) == ([[6, 7, 0], [4, 5, 0], [0, 0, 0]], [15, 9, 10, -1])
    assert batch_ops.get_prompt_logprobs_token_ids_cpu(3, starts, slots, computed, tokens)[1:].tolist() == [12, 13]

    counts, sampled = torch.zeros(3, 30, dtype=torch.int32), torch.tensor([[24], [29]])
    batch_ops.post_update_cpu(slots, computed, last, counts, sampled, ints(1, 0), ints(0, 0), starts, tokens, total)
    assert (computed.tolist(), total.tolist(), last.flatten().tolist()) == ([3, 0, 4], [5, 0, 5], [0, 0, 24])
    assert (tokens[2, 4], counts.nonzero().tolist()) == (24, [[2, 24]])


def test_sampling_is_greedy_at_temperature_zero_and_otherwise_follows_the_distribution():
    logits, slots = torch.tensor([0.2, 0.8]).log().expand(600, 2), torch.arange(600) % 2
    arguments = (logits, slots, torch.tensor([0.0, 1.0]), torch.tensor([5, -5]), torch.arange(600), False)
    tokens = sampler_ops.gumbel_sample_cpu(*arguments)
    assert tokens[::2].all()
    assert tokens[1::2].float().mean() == pytest.approx(0.8, abs=0.08)
    assert torch.equal(tokens, sampler_ops.gumbel_sample_cpu(*arguments))


def test_a_stop_token_is_masked_until_min_tokens_unless_a_grammar_leaves_no_other():
    logits, slots, positions = torch.zeros(3, 3), torch.tensor([0, 0, 1]), torch.tensor([3, 4, 0])
    allowed, biases = (ints(0, 1), ints([0], [2])), (ints(1, 0), ints([1], [0]), torch.tensor([[0.5], [0.0]]))
    stops = (ints(5, 5), ints(1, 1), ints(0, 1), ints([2], [2]))
    sampler_ops.apply_logit_bias_cpu(logits, slots, positions, *allowed, *biases, *stops)
    assert logits.tolist() == [[0, 0.5, -torch.inf], [0, 0.5, 0], [-torch.inf, -torch.inf, 0]]


def test_the_stand_in_for_rocm_denies_gpus_that_a_later_release_asks_for(monkeypatch):
    from harness.plugin.cpu import stand_ins

    monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", None)  # Puts it back afterwards.
    stand_ins._for_rocm_attn(SimpleNamespace(PagedAttention=SimpleNamespace()))
    from vllm.platforms.rocm import on_a_later_gpu

    assert on_a_later_gpu() is False
    with pytest.raises(ImportError):
        from vllm.platforms.rocm import RocmPlatform  # noqa: F401
