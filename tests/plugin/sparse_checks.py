"""The stand-ins for sparse MLA, on padded pages that vLLM's Triton writer has filled. test_interpreter.py runs this."""

import pytest
import torch

from harness.plugin.cpu import sparse_ops
from harness.plugin.interpreter import setup

setup.install()

BLOCK = 64
LENGTHS = (70, 9)
STARTS = torch.tensor([0, 70, 79])
TOKENS = sum(LENGTHS)
TABLE = torch.tensor([[3, 1], [2, 0]])
SLOTS = torch.cat([3 * BLOCK + torch.arange(64), BLOCK + torch.arange(6), 2 * BLOCK + torch.arange(9)])


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def padded_pages(size, dtype):
    return torch.zeros((4, BLOCK + 4, size), dtype=dtype)[:, :BLOCK]


def assert_close(ours, expected, share):
    assert (ours.float() - expected.float()).norm() < share * expected.float().norm()


class Written:
    """Holds both caches after the writer, and what it was given to store. Nothing is rotated."""

    def __init__(self, kv_cache_dtype):
        from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

        self.index_cache = padded_pages(132, torch.uint8)
        self.cache = padded_pages(656, torch.uint8) if kv_cache_dtype != "auto" else padded_pages(576, torch.bfloat16)
        self.index_keys = torch.empty(TOKENS, 128, dtype=torch.bfloat16)
        latent = torch.empty(TOKENS, 512, dtype=torch.bfloat16)
        rope_keys = random(TOKENS, 64, seed=1)
        no_turn = torch.tensor([[1.0] * 32 + [0.0] * 32])
        uneven = torch.logspace(-3, 2, 512, base=2)  # So that the scales differ.
        fused_norm_rope(
            *(torch.zeros(TOKENS, dtype=torch.int64), random(TOKENS, 16), torch.ones(16), 1e-6),
            *(random(TOKENS, 512), uneven, 1e-6, rope_keys, no_turn),
            *(random(TOKENS, 128), uneven[::4].clone(), torch.zeros(128), 1e-6, no_turn),
            torch.zeros(TOKENS, 128, dtype=torch.int32),
            slot_mapping=SLOTS,
            indexer_k_cache=self.index_cache,
            mla_kv_cache=self.cache,
            mla_kv_cache_dtype=kv_cache_dtype,
            kv_c_out=latent,
            index_k_out=self.index_keys,
        )
        self.rows = torch.cat((latent, rope_keys), dim=1)


@pytest.fixture(scope="module")
def plain():
    return Written("auto")


@pytest.fixture(scope="module")
def quantised():
    return Written("fp8_ds_mla")


def index_scores(queries, weights, keys):
    return torch.einsum("qh,qhk->qk", weights, torch.einsum("qhd,kd->qhk", queries.float(), keys.float()).relu())


def test_prefill_gathers_and_scores_the_written_index_keys(plain):
    keys = torch.empty(TOKENS, 128, dtype=sparse_ops.FP8)
    scales = torch.empty(TOKENS, 4, dtype=torch.uint8)
    sparse_ops.cp_gather_indexer_k_quant_cache(plain.index_cache, keys, scales, TABLE, STARTS)
    scales = scales.view(torch.float32)
    assert len(scales.unique()) > 1
    assert_close(keys.float() * scales, plain.index_keys, 0.04)

    queries, weights = random(2, 4, 128).to(sparse_ops.FP8), random(2, 4).float()
    logits = sparse_ops.fp8_fp4_mqa_logits((queries, None), (keys, scales[:, 0]), weights, STARTS[:2], STARTS[1:])
    expected = index_scores(queries, weights, plain.index_keys)
    assert_close(logits[0, :70], expected[0, :70], 0.08)
    assert_close(logits[1, 70:], expected[1, 70:], 0.08)
    assert (logits[1, :70] == sparse_ops.UNWRITTEN).all()
    moved = sparse_ops.fp8_fp4_mqa_logits((queries, None), (keys, scales[:, 0]), weights, STARTS[:2], STARTS[1:], 70)
    assert torch.equal(moved[1], logits[1].roll(-70)[:70])


@pytest.mark.parametrize("lengths", [[[69, 70], [8, 9]], [[70], [9]]])
def test_decode_scores_each_query_up_to_its_own_length(plain, lengths):
    queries, weights = random(2, 2, 4, 128).to(sparse_ops.FP8), random(4, 4).float()
    lengths = torch.tensor(lengths)
    cache = plain.index_cache.unsqueeze(-2)
    logits = sparse_ops.fp8_fp4_paged_mqa_logits((queries, None), cache, weights, lengths, TABLE, None, 100)
    indices = torch.zeros(4, 16, dtype=torch.int32)
    sparse_ops.top_k_per_row_decode(logits, 2, lengths, indices)
    expected = index_scores(queries.flatten(0, 1), weights, plain.index_keys)
    for row, (start, length) in enumerate([(0, 69), (0, 70), (70, 8), (70, 9)]):
        assert_close(logits[row, :length], expected[row, start : start + length], 0.08)
        best = logits[row, :length].argsort(descending=True)[:16].tolist()
        assert sorted(indices[row].tolist()) == [-1] * (16 - len(best)) + sorted(best)


def test_prefills_top_k_counts_from_the_rows_start():
    logits = torch.tensor([[9.0, 1, 3, 2, 9], [9, 9, 9, 0, 9]])
    indices = torch.zeros(2, 2, dtype=torch.int32)
    sparse_ops.top_k_per_row_prefill(logits, torch.tensor([1, 3]), torch.tensor([4, 4]), indices)
    assert indices.sort().values.tolist() == [[1, 2], [-1, 0]]


def test_the_gather_unpacks_fp8_ds_mla(quantised):
    rows = torch.empty(TOKENS, 576, dtype=torch.bfloat16)
    sparse_ops.cp_gather_and_upconvert_fp8_kv_cache(quantised.cache, rows, TABLE, STARTS[:2], 2)
    for group in range(0, 512, 128):
        assert_close(rows[:, group : group + 128], quantised.rows[:, group : group + 128], 0.04)
    assert torch.equal(rows[:, 512:], quantised.rows[:, 512:])

    tail = torch.empty(10, 576, dtype=torch.bfloat16)
    sparse_ops.cp_gather_and_upconvert_fp8_kv_cache(quantised.cache, tail, TABLE, STARTS, 1, torch.tensor([60]))
    assert torch.equal(tail, rows[60:70])


def test_both_kernels_attend_to_just_the_listed_tokens(plain, quantised):
    tokens = torch.tensor([2, 66, 75])
    queries = torch.zeros(1, 4, 576, dtype=torch.bfloat16)
    sparse_ops.concat_mla_q(random(1, 2, 512), random(1, 2, 64), queries)
    assert torch.equal(queries[:, :2, 512:], random(1, 2, 64))
    rows = plain.rows[tokens].float()
    expected = torch.nn.functional.scaled_dot_product_attention(queries.float(), rows, rows[:, :512], scale=0.02)
    log_sums = (0.02 * queries.float() @ rows.T).logsumexp(dim=-1)

    slots = torch.tensor([[[-1, *SLOTS[tokens], SLOTS[0]]]])
    flat = plain.cache.reshape(-1, 1, 576)
    output, _, ours = sparse_ops.flash_mla_sparse_fwd(queries, flat, slots, 0.02, topk_length=torch.tensor([4]))
    assert_close(output, expected, 0.01)
    assert_close(ours, log_sums, 0.01)

    cache = quantised.cache.unsqueeze(-2)
    output, ours = sparse_ops.flash_mla_with_kvcache(queries[None], cache, slots, 0.02, topk_length=torch.tensor([4]))
    assert_close(output[0], expected, 0.05)
    assert_close(ours[0].T, log_sums, 0.05)
