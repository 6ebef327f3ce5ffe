"""Faults on the metadata builders of vLLM's CUDA backends, which a CPU can construct."""

from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import triton_attn
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.worker.utils import AttentionGroup

from harness.core.cell import Cell
from harness.core.faults import FAULTS
from harness.engine.command import serve_command
from harness.kv.geometry import Unsupported
from harness.plugin import probe
from harness.plugin.faults.base import BatchRow, Write
from harness.plugin.faults.inject import INJECTIONS, inject
from harness.plugin.faults.tables import PaddingWrite


@pytest.fixture
def faulty_group(monkeypatch):
    def make(fault, module, backend, block_tokens=16, kernel_block_tokens=16):
        monkeypatch.setattr(AttentionGroup, "create_metadata_builders", AttentionGroup.create_metadata_builders)
        monkeypatch.setattr(module, "get_num_attention_heads_from_layers", lambda *_: 4)
        config = MagicMock(speculative_config=None)
        config.model_config = MagicMock(max_model_len=2048, dtype=torch.bfloat16, rswa_window=None)
        config.model_config.get_num_kv_heads.return_value = 2
        config.model_config.get_head_size.return_value = 64
        config.cache_config.num_gpu_blocks = 100
        config.parallel_config.decode_context_parallel_size = 1
        config.scheduler_config = SimpleNamespace(max_num_seqs=8, max_num_batched_tokens=256)
        config.compilation_config = SimpleNamespace(
            cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE, cudagraph_capture_sizes=[8], max_cudagraph_capture_size=8
        )
        spec = FullAttentionSpec(block_size=block_tokens, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
        group = AttentionGroup(backend, ["layer"], spec, 0)
        inject(fault)
        group.create_metadata_builders(config, torch.device("cpu"), kernel_block_tokens)
        return group

    return make


def decode_batch(table, lengths):
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        num_reqs=len(lengths),
        num_actual_tokens=len(lengths),
        max_query_len=1,
        max_seq_len=int(lengths.max()),
        block_table_tensor=table,
        slot_mapping=torch.zeros(len(lengths), dtype=torch.int64),
    )


def test_what_a_graph_captured_shows_the_fault_of_a_later_step(faulty_group):
    builder = faulty_group("offset-wrap", triton_attn, triton_attn.TritonAttentionBackend).get_metadata_builder()
    table = torch.zeros(8, 4, dtype=torch.int32)
    lengths = torch.ones(8, dtype=torch.int32)
    with torch.inference_mode():
        captured = builder.build_for_cudagraph_capture(decode_batch(table[:2], lengths[:2]))
    builder.build(0, decode_batch(table, lengths))  # A wider batch in between.

    table[:2, :2] = torch.tensor([[3, 70], [99, 5]])
    lengths[:2] = torch.tensor([20, 31])
    builder.build(0, decode_batch(table[:2], lengths[:2]))
    assert captured.block_table[:, :2].tolist() == [[3, 70 - 64], [99 - 64, 5]]
    assert captured.seq_lens.tolist() == [20, 31]
    assert table[:2, :2].tolist() == [[3, 70], [99, 5]]


def test_a_fault_that_a_replay_would_skip_is_refused(faulty_group):
    with pytest.raises(Unsupported, match="piecewise"):
        faulty_group("dirty-tail", triton_attn, triton_attn.TritonAttentionBackend)
    for name, install in INJECTIONS.items():
        fault = getattr(install, "__self__", None)
        assert getattr(fault, "survives_replay", True) == FAULTS[name].survives_replay


def test_padding_write_counts_the_tokens_of_a_batch_that_vllm_has_padded():
    spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=8, dtype=torch.float32)
    fault = PaddingWrite(spec, 16, blocks=4)
    fault.rows = [BatchRow(index=0, query_end=5, query_tokens=5, tokens=5)]
    keys = torch.arange(8)
    slots = torch.tensor([16, 17, 18, 19, 20, -1, -1, -1])
    _, stray = fault.writes(Write(keys, keys, torch.zeros(4), slots))
    assert (stray.key.tolist(), stray.slots.tolist()) == ([4], [63])


def test_flashinfer_gets_the_block_of_qwen3_next_and_names_its_decode_kernel(faulty_group, monkeypatch):
    flashinfer = import_module("vllm.v1.attention.backends.flashinfer")
    monkeypatch.setattr(flashinfer, "can_use_trtllm_attention", lambda *_, **__: False)
    monkeypatch.setattr(flashinfer, "get_per_layer_parameters", lambda *_: {})
    monkeypatch.setattr(flashinfer, "infer_global_hyperparameters", lambda _: MagicMock(has_sinks=False))
    group = faulty_group("kernel-block-size", flashinfer, flashinfer.FlashInferBackend, 544, 32)
    assert group.get_metadata_builder().page_size == 544

    worker = SimpleNamespace(model_runner=SimpleNamespace(attn_groups=[[group]], kernel_block_sizes=[32]))
    facts = probe._group(worker, 0, group)
    assert (facts["metadata_block_tokens"], facts["kernel_block_tokens"]) == (544, 32)
    assert facts["decode_kernel"] == "flashinfer-native"
    group.get_metadata_builder().flashinfer_trtllm_api_decode_kernel = flashinfer.FlashInferDecodeKernel.XQA
    assert probe._group(worker, 0, group)["decode_kernel"] == "xqa"


def test_flashinfers_kernel_depends_on_no_web_request(monkeypatch):
    flashinfer = import_module("vllm.utils.flashinfer")
    monkeypatch.setattr(flashinfer.requests, "get", lambda *_, **__: pytest.fail("vLLM asked the web"))
    monkeypatch.setattr(flashinfer, "has_flashinfer_cubin", flashinfer.has_flashinfer_cubin.__wrapped__)
    for name, value in serve_command(Cell("any/model", "gpu", "gsm8k", backend="FLASHINFER")).env.items():
        monkeypatch.setenv(name, value)
    assert flashinfer.has_nvidia_artifactory.__wrapped__()
