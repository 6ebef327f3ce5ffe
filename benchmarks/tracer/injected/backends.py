"""For each fault, a subclass of the `sdpa` backend under the fault's name. Only an engine imports this."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index

from benchmarks.tracer.injected.base import Fault, Step
from benchmarks.tracer.injected.catalogue import FURTHER, NAMED
from benchmarks.tracer.injected.mended import MENDED
from benchmarks.tracer.injected.misread import Misread
from benchmarks.tracer.injected.undone import UNDONE
from harness.plugin.cpu.backends import PageListBuilder, PageLists, SdpaBackend, SdpaImpl


@dataclass
class Batch(PageLists):
    in_prompt: list[bool] = field(default_factory=list)


class BatchBuilder(PageListBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        lists = super().build(common_prefix_len, common_attn_metadata, fast_build)
        return Batch(**vars(lists), in_prompt=common_attn_metadata.is_prefilling[: len(lists.pages)].tolist())


_faults: dict[type[Fault], Fault] = {}


def _installed(kind: type[Fault]) -> Fault:
    """All layers share one instance."""
    if kind not in _faults:
        _faults[kind] = kind()
        _faults[kind].install(setattr)
    return _faults[kind]


class FaultyImpl(SdpaImpl):
    kind: type[Fault]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fault = _installed(self.kind)

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        block_tokens = kv_cache.shape[2]
        self.slots = slot_mapping
        self.replaced = kv_cache[slot_mapping // block_tokens, :, slot_mapping % block_tokens]
        super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, kv_cache: Any, attn_metadata: Any, output: Any, **_: Any
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        step = Step(
            layer=extract_layer_index(layer.layer_name),
            spans=attn_metadata.spans(kv_cache.shape[2]),
            in_prompt=attn_metadata.in_prompt,
            query=query,
            cache=kv_cache,
            slots=self.slots,
            replaced=self.replaced,
            scale=self.scale,
            window=self.window,
            output=output,
        )
        self.fault.after_write(step)
        super().forward(layer, query, key, value, kv_cache, attn_metadata, output)
        self.fault.after_read(step)
        return output


def _backend(kind: type[Fault]) -> type[SdpaBackend]:
    impl = type(f"{kind.__name__}Impl", (FaultyImpl,), {"kind": kind})
    members = {
        "__module__": __name__,
        "get_impl_cls": staticmethod(lambda: impl),
        "get_builder_cls": staticmethod(lambda: BatchBuilder),
    }
    return type(kind.__name__, (SdpaBackend,), members)


globals().update({kind.__name__: _backend(kind) for kind in (*NAMED, *FURTHER, *UNDONE, *MENDED, Misread)})
