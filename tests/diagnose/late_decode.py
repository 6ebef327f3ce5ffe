"""A backend with a bug of no known kind: past 256 tokens, its decode kernel loses the second block."""

import torch

from benchmarks.tracer.injected.backends import BatchBuilder, FaultyImpl
from benchmarks.tracer.injected.base import Fault, Step
from harness.plugin.cpu.backends import SdpaBackend


class LateDecode(Fault):
    def after_read(self, step: Step) -> None:
        for span in step.decodes:
            if span.kv_tokens > 256:
                is_kept = torch.arange(span.kv_tokens) // step.block_tokens != 1
                step.attend(span, visible=step.visible(span) & is_kept)


class Impl(FaultyImpl):
    kind = LateDecode


class Backend(SdpaBackend):
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: BatchBuilder)
