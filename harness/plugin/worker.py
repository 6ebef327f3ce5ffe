"""Defines the worker mixin that pads pages and switches the allocator."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.worker.utils import select_common_block_size

from harness.kv.geometry import Unsupported, padded_bytes
from harness.plugin import allocator, lines, settings
from harness.plugin.block_policy import BlockPolicyWorker, Specs
from harness.plugin.versions import adapter

version = adapter()


def _padded(layer: Any, padding: str) -> Any:
    spec = version.spec_of(layer)
    return version.with_spec(layer, replace(spec, page_size_padded=padded_bytes(spec.page_size_bytes, padding)))


@torch.inference_mode()
def _wipe_input_ids(runner: Any) -> None:
    """Gives the rows that pad a batch another token than they last had.

    In a real model such a row computes garbage. In a tracer it would write its old, right keys to its old slot, and
    so hide a slot mapping that is not padded.
    """
    if hasattr(runner, "input_buffers"):
        runner.input_buffers.input_ids.zero_()
    else:
        runner.input_ids.gpu.zero_()


class KvWorker(BlockPolicyWorker):
    padding = "none"
    pads_a_tracer = False

    def init_device(self) -> None:
        super().init_device()
        if os.getenv(settings.ALLOCATOR) == "integrated":
            allocator.install()
        for name in ("determine_available_memory", "compile_or_warm_up_model"):
            setattr(self, name, lines.warming_up()(getattr(self, name)))
        is_tracer = Path(self.model_config.model, "tracer.json").exists()
        self.pads_a_tracer = is_tracer and not self.model_config.enforce_eager

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self.pads_a_tracer:
            _wipe_input_ids(self.model_runner)
        return super().execute_model(*args, **kwargs)

    def get_kv_cache_spec(self) -> Specs:
        """Pads vLLM's own specs, so that whichever allocator follows has to honour the padding."""
        layers = super().get_kv_cache_spec()
        self.padding = os.getenv(settings.PADDING, "none")
        if self.padding == "none":
            return layers
        padded = {name: _padded(layer, self.padding) for name, layer in layers.items()}
        specs = {name: version.spec_of(layer) for name, layer in padded.items()}
        if any(getattr(spec, "alignment", None) for spec in specs.values()):
            raise Unsupported("vLLM aligns this model's pages itself, and would drop any other padding")
        self._refuse_partial_rows(specs)
        # vLLM's grouping would then enlarge the smaller blocks but not their padding, and fail an assertion.
        if len({spec.block_size for spec in specs.values() if isinstance(spec, AttentionSpec)}) > 1:
            self._refuse_padded_splits(specs)
        return padded

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        for group in kv_cache_config.kv_cache_groups:
            self._refuse_padded_splits(allocator.layer_specs(group))
        super().initialize_from_config(kv_cache_config)

    def _refuse_partial_rows(self, specs: Specs) -> None:
        """Refuses a padding on which vLLM's sparse MLA would fail an assertion."""
        layers = self.compilation_config.static_forward_context
        for layer, spec in specs.items():
            if getattr(layers[layer], "use_sparse", False) and spec.page_size_bytes % spec.state_content_size_bytes:
                raise Unsupported("sparse MLA addresses its pool by whole tokens, so of paddings it takes only double")

    def _refuse_padded_splits(self, specs: Specs) -> None:
        """Refuses a padded page that cannot be split, before any allocator trips over it."""
        layers = self.compilation_config.static_forward_context
        for layer, spec in specs.items():
            if isinstance(spec, AttentionSpec) and spec.page_size_padded:
                backends = [layers[layer].get_attn_backend()]
                allocator.page_of(spec, select_common_block_size(spec.block_size, backends))
