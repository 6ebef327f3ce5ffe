"""DeepSeek-V4's stand-ins, and its and MiniMax-M3's kernels in lockstep. test_interpreter.py runs this file."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as reference

from harness.plugin.interpreter import lockstep, setup

setup.install()
lockstep.install()

from vllm.models.common.ops.fused_qk_rmsnorm import fused_q_kv_rmsnorm  # noqa: E402
from vllm.models.deepseek_v4.common.ops import cache_utils, fused_inv_rope_fp8_quant  # noqa: E402
from vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache import compress_norm_rope_store_triton  # noqa: E402
from vllm.models.deepseek_v4.xpu.xpu_qnorm_rope_kv_fp8_insert import xpu_qnorm_rope_kv_fp8_insert  # noqa: E402
from vllm.models.minimax_m3.common.ops import index_topk, sparse_attn  # noqa: E402

from harness.plugin.cpu import compressed_ops as ops  # noqa: E402
from harness.plugin.cpu import sparse_ops  # noqa: E402

BLOCK = 8
TABLE = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32)
POSITIONS = torch.tensor([*range(12), *range(3), 0])
SLOTS = torch.tensor([*range(24, 32), *range(8, 12), *range(16, 19), -1])
LENGTHS = torch.tensor([12, 3], dtype=torch.int32)
ANGLES = torch.outer(torch.arange(16), torch.logspace(0, -3, 32))
COS_SIN = torch.cat((ANGLES.cos(), ANGLES.sin()), dim=1)
CONFIG = DeepseekV4Config(hidden_size=32, moe_intermediate_size=16, n_routed_experts=4, num_experts_per_tok=2)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def padded_pages(size=584):
    return torch.zeros((4, BLOCK * size + 64), dtype=torch.uint8)[:, : BLOCK * size].unflatten(1, (BLOCK, size))


def assert_close(ours, expected, share=0.01):
    assert (ours.float() - expected.float()).norm() < share * expected.float().norm()


def randomised(module):
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = random(*parameter.shape, seed=seed).float() / 4
    return module.requires_grad_(False)


ROWS = random(16, 512) * torch.logspace(-3, 2, 512, base=2).bfloat16()  # So that the scales differ.


@pytest.fixture(scope="module")
def written():
    """Returns the cache and the queries after vLLM's Triton kernels for XPU, which have the same job as CUDA's op."""
    cache, queries = padded_pages(), random(16, 2, 512)
    xpu_qnorm_rope_kv_fp8_insert(queries, ROWS, cache, SLOTS, POSITIONS, COS_SIN, 1e-6, BLOCK)
    return cache, queries


def test_the_writer_gives_the_same_bytes_as_vllms(written):
    cache = padded_pages()
    insert = ops.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    queries = insert(random(16, 2, 512), ROWS, cache.view(4, -1), SLOTS, POSITIONS, COS_SIN, 4, 1e-6, BLOCK)
    assert torch.equal(cache, written[0])
    assert_close(queries[:, :2], written[1], 0.001)
    assert queries.shape[1] == 4 and not queries[:, 2:].any()


@pytest.mark.parametrize("counts", [None, torch.tensor([7, 2], dtype=torch.int32)])
def test_the_gather_gives_the_same_rows_as_vllms(written, counts):
    ours, expected = torch.zeros((2, 2, 16, 512), dtype=torch.bfloat16)
    ops.dequantize_and_gather_k_cache(ours, written[0], LENGTHS, counts, TABLE, BLOCK, 3)
    cache_utils._DEQUANTIZE_AND_GATHER_K_CACHE_KERNEL(expected, written[0], LENGTHS, counts, TABLE, BLOCK, 3)
    assert torch.equal(ours, expected) and ours.any()


def test_both_kernels_take_one_softmax_over_the_listed_rows_and_the_sink(written):
    cache, queries = written[0].unsqueeze(-2), written[1][:1]
    rows = sparse_ops.read_rows(cache, SLOTS[[2, 9, 13]] // BLOCK, SLOTS[[2, 9, 13]] % BLOCK, BLOCK)
    sinks = torch.tensor([-1.0, 2.0])
    scores = torch.cat((0.02 * queries[0].float() @ rows.float().T, sinks[:, None]), dim=1)
    expected = scores.softmax(dim=1)[:, :3] @ rows.float()

    output, _, _ = sparse_ops.flash_mla_sparse_fwd(queries, rows[:, None], torch.arange(3)[None, None], 0.02, sinks)
    assert_close(output[0], expected)
    extra = {"extra_k_cache": cache, "extra_indices_in_kvcache": SLOTS[None, None, [13, 0]], "extra_topk_length": [1]}
    sparse_ops.flash_mla_with_kvcache(
        queries[None], cache, SLOTS[None, None, [2, 15, 9]], 0.02, attn_sink=sinks, out=output.zero_()[None], **extra
    )
    assert_close(output[0], expected)


def test_hyper_connections_mix_as_in_transformers():
    connection = randomised(reference.DeepseekV4HyperConnection(CONFIG))
    mixing = (connection.fn, connection.scale, connection.base, 1e-6, 1e-6, 1e-6, 2.0, 20)
    norm = {"norm_weight": random(32), "norm_eps": 1e-6}
    streams, *weights, _ = ops.mhc_pre_broadcast_tilelang(random(5, 32), *mixing, **norm)
    output = random(5, 32, seed=1)
    after, *_, layer_input = ops.mhc_fused_post_pre_tilelang(output, streams, *weights, *mixing, **norm)

    post, comb, _ = connection(random(1, 5, 1, 32).float().repeat(1, 1, 4, 1))
    expected = post[..., None] * output[:, None] + comb.transpose(-1, -2) @ streams.float()
    assert_close(after, expected[0])
    assert_close(ops.mhc_post_tilelang(output, streams, *weights), expected[0])
    assert_close(layer_input, torch.nn.functional.rms_norm(connection(expected)[2][0], [32]) * random(32))
    head = randomised(reference.DeepseekV4HyperHead(CONFIG))
    ours = ops.hc_head_fused_kernel_tilelang(after, head.hc_fn, head.hc_scale, head.hc_base, 1e-6, 1e-6)
    assert_close(ours, head(expected)[0])


def test_experts_are_chosen_and_computed_as_in_transformers():
    router = randomised(reference.DeepseekV4TopKRouter(CONFIG))
    router.e_score_correction_bias = random(4).float()
    experts = randomised(reference.DeepseekV4Experts(CONFIG))
    inputs = 8 * random(9, 32).float()
    logits, *chosen = router(inputs)
    weights, ids = torch.empty(9, 2), torch.empty((9, 2), dtype=torch.int32)
    ops.topk_hash_softplus_sqrt(weights, ids, None, logits, True, 1.5, router.e_score_correction_bias)
    layer = SimpleNamespace(w13_weight=experts.gate_up_proj, w2_weight=experts.down_proj, swiglu_limit=10.0)
    assert_close(ops.fused_experts(layer, inputs, weights, ids), experts(inputs, *chosen[::-1]), 1e-5)


def compressed(size):
    cache = padded_pages(584 if size == 512 else 132)
    states = random(4, BLOCK, 4 * size).float()
    requests = torch.tensor([0] * 12 + [1] * 4)
    layout = (64, 576, 8) if size == 512 else (128, 128, 4)
    compress_norm_rope_store_triton(
        *(states, 16, requests, POSITIONS, SLOTS, TABLE, BLOCK, 2 * size, COS_SIN, cache),
        *(SimpleNamespace(slot_mapping=SLOTS), {}, size, 64, 4, True, False, random(size), 1e-6, *layout),
    )
    return [cache]


def combined():
    chosen = torch.arange(15 * 4, dtype=torch.int32).reshape(15, 4)
    starts = torch.tensor([0, 12, 15], dtype=torch.int32)
    return cache_utils.combine_topk_swa_indices(chosen, starts, LENGTHS, LENGTHS, 4, 4, 4, 20, 5)


def sparse_pages():
    """One request crosses into its third page, and shares its first with the other."""
    table, starts = torch.tensor([[1, 2, 3], [1, 0, 4]]), torch.tensor([0, 7, 9])
    cached, lengths = torch.tensor([253, 300]), torch.tensor([260, 302])
    scores = index_topk.minimax_m3_index_score(
        random(9, 2, 128), random(5, 128, 128), table, starts, lengths, cached, 7, 302, 2
    )
    pages = index_topk.minimax_m3_index_topk(scores, starts, cached, 7, 2, 0, 1)
    output = torch.zeros(9, 4, 128, dtype=torch.bfloat16)
    sparse_attn.minimax_m3_sparse_attn(
        random(9, 4, 128), random(5, 2, 128, 256), pages, table, starts, lengths, cached, 7, 2, 0.1, output
    )
    return pages, output


LAUNCHES = {
    "sparse pages": sparse_pages,
    "rows": lambda: compressed(512),
    "index keys": lambda: compressed(128),
    "indices": combined,
    "norms": lambda: fused_q_kv_rmsnorm(random(16, 64), ROWS, random(64), random(512), 1e-6),
    "outputs": lambda: fused_inv_rope_fp8_quant(random(16, 2, 512), POSITIONS, COS_SIN, 1, 2, quantize=False)[:1],
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_programs_in_lockstep_store_the_same_as_in_turn(name, monkeypatch):
    in_turn = LAUNCHES[name]()
    monkeypatch.setattr(lockstep, "modules", ["vllm"])
    monkeypatch.setattr(type(lockstep.builder), "set_grid_idx", None)  # Only a launch in turn calls it.
    for ours, expected in zip(LAUNCHES[name](), in_turn, strict=True):
        assert torch.equal(ours, expected) and ours.any()
