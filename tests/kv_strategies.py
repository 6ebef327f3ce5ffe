"""Random pools for the allocator's property tests."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

from harness.kv.geometry import LAYOUTS, PADDINGS, Page, Pool, Stack, Unsupported, derive, padded_bytes
from harness.kv.views import allocate

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_CUDA)])


@dataclass
class Case:
    stacks: list[Stack]
    layout: str
    dtype: torch.dtype
    budget_bytes: int
    pool: Pool

    def views(self, device):
        return allocate(self.pool, dict.fromkeys(self.pool.views, self.dtype), torch.device(device))


@st.composite
def pools(draw, layouts=LAYOUTS, max_stacks=2, min_blocks=1):
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    layout, padding = draw(st.sampled_from(layouts)), draw(st.sampled_from(PADDINGS))
    split = draw(st.sampled_from([1, 2, 3])) if padding == "none" else 1
    slots = draw(st.integers(1, 8)) * split
    stacks = []
    try:
        for index in range(draw(st.integers(1, max_stacks))):
            shape = (draw(st.integers(1, 3)), slots, 2 * draw(st.sampled_from([4, 8, 12])) * dtype.itemsize)
            page = Page(*shape, padded_bytes(Page(*shape).content_bytes, padding), split)
            stacks.append(Stack(tuple(f"{index}.{n}" for n in range(draw(st.integers(1, 3)))), page))
        one_block = derive([stacks], layout, 2**30).block_bytes
        budget = draw(st.integers(min_blocks * one_block, (min_blocks + 6) * one_block))
        return Case(stacks, layout, dtype, budget, derive([stacks], layout, budget))
    except Unsupported:
        assume(False)
