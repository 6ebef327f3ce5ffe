"""The plugin against the installed vLLM's own code: its views, its runners and its argument parser."""

import inspect
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from vllm.config import CacheConfig
from vllm.v1.core.kv_cache_utils import get_kv_cache_config_from_groups
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheGroupSpec, KVCacheLayout, SlidingWindowSpec
from vllm.v1.worker.utils import allocate_kv_cache as stock_allocate

from harness.config.grid import CONF, expand, trigger_overrides
from harness.config.keys import GRAPH_MODES
from harness.core.faults import FAULTS
from harness.doctor.self_test_cells import healthy_cell
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.kv.geometry import LAYOUTS, PADDINGS, Unsupported, padded_bytes
from harness.plugin import allocator, entry, settings
from tests.conftest import ONE_CELL
from tests.kv_strategies import on_each_device

PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
print(*(action.option_strings[0] for action in serve._actions if action.option_strings))
print(len([parser.parse_args(["serve", *line.rstrip("\\n").split("\\t")]) for line in sys.stdin]))
"""


def placement(view):
    return (
        view.shape,
        view.dtype,
        view.storage_offset(),
        [s for s, n in zip(view.stride(), view.shape, strict=True) if n > 1],
    )


@on_each_device
@given(
    layout=st.sampled_from(LAYOUTS),
    padding=st.sampled_from(PADDINGS),
    split=st.sampled_from([1, 1, 2, 4]),
    heads=st.integers(1, 4),
    layers=st.lists(st.integers(1, 3), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]),
    budget=st.integers(400_000, 800_000),
)
def test_views_are_those_of_stock_vllm(device, layout, padding, split, heads, layers, dtype, budget):
    shape = {"block_size": 16 * split, "num_kv_heads": heads, "head_size": 8, "dtype": dtype}
    if padding != "none":
        shape["page_size_padded"] = padded_bytes(FullAttentionSpec(**shape).page_size_bytes, padding)
    specs = [FullAttentionSpec(**shape), SlidingWindowSpec(**shape, sliding_window=32)]
    groups = [KVCacheGroupSpec([f"{g}.{n}" for n in range(count)], specs[g]) for g, count in enumerate(layers)]
    cache_config = CacheConfig()
    cache_config.kv_cache_layout = layout
    vllm_config = SimpleNamespace(cache_config=cache_config, attention_config=SimpleNamespace(hisparse_config=None))
    try:
        config = get_kv_cache_config_from_groups(vllm_config, groups, budget)
    except (AssertionError, ValueError):
        assume(False)
    arguments = (config, torch.device(device), KVCacheLayout[layout], [16] * len(groups))
    try:
        expected = stock_allocate(*arguments)
    except (AssertionError, ValueError):
        with pytest.raises(Unsupported):
            allocator.allocate_kv_cache(*arguments)
        return
    views = allocator.allocate_kv_cache(*arguments)
    assert {name: placement(v) for name, v in views.items()} == {name: placement(v) for name, v in expected.items()}
    assert all(map(allocator.owns, views.values())) and not any(map(allocator.owns, expected.values()))


def test_both_model_runners_get_the_integrated_allocator(monkeypatch):
    runners = [import_module(name) for name in allocator.RUNNER_MODULES]
    for runner in runners:
        assert runner.allocate_kv_cache is stock_allocate
        monkeypatch.setattr(runner, "allocate_kv_cache", stock_allocate)
    allocator.install()
    assert [runner.allocate_kv_cache for runner in runners] == [allocator.allocate_kv_cache] * 2
    assert list(inspect.signature(allocator.allocate_kv_cache).parameters) == list(
        inspect.signature(stock_allocate).parameters
    )


def test_an_installed_harness_changes_nobodys_server(monkeypatch):
    monkeypatch.delenv(settings.PLATFORM, raising=False)
    assert entry.platform() is None


def test_every_fault_of_the_catalogue_has_an_injection():
    assert list(import_module("harness.plugin.faults.inject").INJECTIONS) == list(FAULTS)


def test_every_gpu_command_line_parses(tmp_path):
    presets = [[f"experiment={path.stem}"] for path in (CONF / "experiment").glob("*.yaml") if "cpu" not in path.stem]
    faults = [[*trigger_overrides(name, "gpu"), f"fault={name}"] for name in FAULTS]
    lines = {"\t".join(["any", *serve_command(healthy_cell("FLASHINFER", "gpu", None, tmp_path)).args])}
    features = [
        ["cuda_graphs=" + ",".join(GRAPH_MODES), "cascade_attention=on,off", "lora=off", *ONE_CELL],
        ["speculation=mtp-2,eagle3:some/draft", "kv_connector=LMCacheConnectorV1,my.own.Connector", *ONE_CELL],
        ["speculation=ngram", "flags.speculative-config.prompt_lookup_max=8", "flags.max_num_seqs=4", *ONE_CELL],
        ["flags.cudagraph-capture-sizes=[1,2]", "flags.disable-hybrid-kv-cache-manager=on,off", *ONE_CELL],
    ]
    for overrides in ([], ["backend=my.own.Backend", "tp=2", "kv_cache_dtype=fp8"], *presets, *faults, *features):
        for cell in expand(["platform=gpu", *overrides]).cells:
            lines.add("\t".join([cell.model, *serve_command(cell).args, "--worker-extension-cls", settings.PROBE]))
    env = {settings.PLATFORM: "cpu", "HF_HUB_OFFLINE": "1"}  # The parser needs some platform for its defaults.
    parsed = subprocess.run(
        [sys.executable, "-c", PARSE], input="\n".join(lines), env=env, text=True, capture_output=True
    )
    assert parsed.stdout.splitlines()[-1:] == [str(len(lines))], parsed.stderr
    flags = {word[2:] for word in parsed.stdout.splitlines()[-2].split() if word.startswith("--")}
    assert len(flags) > 200 and flags <= set(find_build(None).flag_names())
