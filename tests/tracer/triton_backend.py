"""A user's backend with a Triton kernel of its own, which writes the cache."""

import torch
import triton
import triton.language as tl

from harness.plugin.cpu.backends import SdpaBackend, SdpaImpl


@triton.jit
def store_rows(rows, cache, slots, block_stride, head_stride, token_stride, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0)
    head = tl.program_id(1)
    slot = tl.load(slots + token)
    columns = tl.arange(0, WIDTH)
    row = tl.load(rows + (token * tl.num_programs(1) + head) * WIDTH + columns)
    place = slot // BLOCK * block_stride + head * head_stride + slot % BLOCK * token_stride
    tl.store(cache + place + columns, row, mask=slot >= 0)


class Impl(SdpaImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = torch.cat((key, value), dim=-1)
        _, kv_heads, block_tokens, width = kv_cache.shape
        store_rows[len(slot_mapping), kv_heads](
            rows, kv_cache, slot_mapping, *kv_cache.stride()[:3], block_tokens, width
        )


class Backend(SdpaBackend):
    @staticmethod
    def get_impl_cls():
        return Impl
