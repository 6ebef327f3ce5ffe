"""The planner's `stock` against vLLM's own rule, and the plugin's groups against the planner's."""

import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import CacheConfig, ModelConfig, VllmConfig
from vllm.model_executor.models import ModelRegistry
from vllm.platforms.interface import Platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, SlidingWindowSpec

from harness.kv import planner
from harness.models.config import read_model
from harness.models.shapes import Serving
from harness.models.without_vllm import cache_without_vllm
from harness.plugin.block_policy import packed_groups, shape_of

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
CLASSES = {
    "qwen3-next-80b-a3b": "qwen3_next.Qwen3NextForCausalLM",
    "granite-4.0-h-small": "granitemoehybrid.GraniteMoeHybridForCausalLM",
    "falcon-h1-7b": "falcon_h1.FalconH1ForCausalLM",
}


class MultiplesOf16(AttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes():
        return [MultipleOf(16)]


@pytest.fixture(scope="module")
def model_config(tmp_path_factory):
    @cache
    def load(name):
        # Registered as a class, vLLM inspects the model here and not in a new interpreter.
        model_class = resolve_obj_by_qualname(f"vllm.model_executor.models.{CLASSES[name]}")
        ModelRegistry.register_model(model_class.__name__, model_class)
        folder = tmp_path_factory.mktemp("shape")
        shutil.copy(SHAPES / f"{name}.json", folder / "config.json")
        return ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16")

    return load


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize(
    ("tp", "kv_cache_dtype", "state_dtype"),
    [(1, "auto", "auto"), (2, "auto", "auto"), (4, "auto", "auto"), (1, "fp8", "auto"), (2, "auto", "float32")],
)
def test_stock_is_what_vllm_computes(model_config, name, tp, kv_cache_dtype, state_dtype):
    config = VllmConfig.__new__(VllmConfig)
    config.model_config, config.speculative_config = model_config(name), None
    config.parallel_config = SimpleNamespace(tensor_parallel_size=tp)
    config.cache_config = CacheConfig(cache_dtype=kv_cache_dtype, mamba_ssm_cache_dtype=state_dtype)
    Platform._align_hybrid_block_size(config, MultiplesOf16)
    model_class, _ = ModelRegistry.resolve_model_cls(config.model_config.architecture, config.model_config)
    state = MambaSpec(
        1, model_class.get_mamba_state_shape_from_config(config), model_class.get_mamba_state_dtype_from_config(config)
    )

    serving = Serving("auto", kv_cache_dtype, state_dtype, tp)
    plan = cache_without_vllm(read_model(str(SHAPES / f"{name}.json")), serving, 16).stock
    assert set(plan.shape.states_bytes) == {state.page_size_bytes}
    assert plan.block_tokens == config.cache_config.block_size
    assert plan.layers[0].page_bytes == (config.cache_config.mamba_page_size_padded or state.page_size_bytes)


layers = st.builds(planner.AttentionSize, st.sampled_from([32, 64, 96]), st.sampled_from([None, None, 50]))
shapes = st.builds(
    lambda attention, state_bytes, count: planner.CacheShape(tuple(attention), (16 * state_bytes,) * count),
    st.lists(layers, min_size=1, max_size=8),
    st.integers(1, 2000),
    st.integers(1, 12),
)


def specs_of(shape, block_tokens, padded_bytes=None):
    specs = []
    for layer in shape.attention:
        common = {"block_size": block_tokens, "num_kv_heads": layer.token_bytes // 32, "head_size": 8}
        window = {"sliding_window": layer.window_tokens} if layer.window_tokens else {}
        specs.append((SlidingWindowSpec if window else FullAttentionSpec)(**common, **window, dtype=torch.half))
    specs += [MambaSpec(block_tokens, ((size,),), (torch.int8,), padded_bytes) for size in shape.states_bytes]
    return {str(index): spec for index, spec in enumerate(specs)}


def assert_same_memory(groups, plan):
    assert sorted(group.layer_names for group in groups) == sorted([str(i) for i in group] for group in plan.groups)
    assert kv_cache_utils._get_kv_cache_bytes_per_block(groups) == plan.block_bytes


@settings(deadline=None)
@given(shapes)
def test_stock_groups_are_those_of_vllm(shape):
    plan = planner.stock(shape)
    specs = kv_cache_utils.unify_kv_cache_spec_page_size(specs_of(shape, plan.block_tokens))
    assert_same_memory(kv_cache_utils._get_kv_cache_groups_uniform_page_size(specs), plan)
    paged = len(shape.attention)
    assert [spec.block_size for spec in specs.values()][:paged] == [x.block_tokens for x in plan.layers[:paged]]


@settings(deadline=None)
@given(shapes, st.sampled_from([16, 48, 160]))
def test_the_plugin_forms_the_planned_groups(shape, block_tokens):
    plan = planner.manual(shape, block_tokens)
    specs = specs_of(shape, block_tokens, plan.layers[-1].page_bytes)
    assert shape_of(specs) == shape
    assert_same_memory(packed_groups(specs), plan)
