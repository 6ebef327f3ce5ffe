"""Refusals before launch, from the installed vLLM's real backend classes and a config.json alone."""

import json
import sys
from dataclasses import replace

import pytest

from harness.core.cell import Cell
from harness.engine.preflight import BackendAnswer, ask_backends, declared_refusals
from harness.models import tiny

DENSE = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
}
HYBRID = tiny.CONFIGS["tiny-falcon-h1"] | {"architectures": ["FalconH1ForCausalLM"], "head_dim": 64}
CONFIGS = {"dense": DENSE, "narrow": DENSE | {"head_dim": 16}, "hybrid": HYBRID, "missing": None}
SPLIT = "a padded page cannot be split"
ACCEPTED, UNKNOWN = object(), object()

ON_A_GPU = [
    *(({"backend": name}, ACCEPTED) for name in ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")),
    ({"backend": "FLASH_ATTN", "block_size": 48, "padding": "align"}, ACCEPTED),
    ({"backend": "FLASH_ATTN", "block_size": 24}, "FLASH_ATTN declares: block_size not supported"),
    ({"backend": "FLASH_ATTN", "args": ("--block-size=24",)}, "block_size not supported"),
    ({"backend": "FLASH_ATTN", "dtype": "float32"}, "dtype not supported"),
    ({"backend": "FLASH_ATTN", "kv_cache_dtype": "fp8"}, UNKNOWN),
    ({"backend": "FLASHINFER", "block_size": 48}, ACCEPTED),
    ({"backend": "FLASHINFER", "block_size": 48, "padding": "align"}, SPLIT),
    ({"backend": "FLASHINFER", "block_size": 48, "padding": "align", "window": 120}, ACCEPTED),
    ({"backend": "FLASHINFER", "block_size": 64, "padding": "double"}, ACCEPTED),
    ({"backend": "FLASHINFER", "model": "narrow"}, "head_size not supported"),
    ({"backend": "FLASHINFER", "model": "hybrid", "padding": "align"}, SPLIT),
    ({"backend": "FLASHINFER", "model": "hybrid", "padding": "align", "block_policy": "aggregate"}, UNKNOWN),
    ({"backend": "TRITON_ATTN", "model": "hybrid", "padding": "align"}, ACCEPTED),
    ({"backend": "FLEX_ATTENTION", "layout": "LBHNC"}, "declares the layouts LBNHC, and not LBHNC"),
    ({"backend": "FLEX_ATTENTION", "kv_cache_dtype": "fp8"}, "kv_cache_dtype not supported"),
    ({"backend": "no.such.Backend"}, UNKNOWN),
    ({"backend": "FLASH_ATTN", "block_size": 24, "model": "missing"}, UNKNOWN),
    ({"backend": "FLASH_ATTN", "args": ("--block-size=many",)}, UNKNOWN),
    ({}, UNKNOWN),
]
ON_A_CPU = [
    ({"block_size": 24, "padding": "align"}, ACCEPTED),
    ({"backend": "paged", "block_size": 128}, ACCEPTED),
    ({"backend": "paged", "block_size": 128, "padding": "align"}, SPLIT),
    ({"backend": "paged", "block_size": 24}, "no kernel block of the backend divides a block of 24"),
    ({"backend": "paged", "layout": "LBNHC"}, "LBHNC, BLHNC, and not LBNHC"),
    ({"backend": "paged", "layout": "LBNHC", "fault": "layout-declaration"}, ACCEPTED),
    ({"kv_cache_dtype": "fp8"}, "cannot quantise"),
]


@pytest.mark.parametrize(("platform", "cases"), [("gpu", ON_A_GPU), ("cpu", ON_A_CPU)])
def test_backends_answer_without_weights_or_a_gpu(tmp_path, platform, cases):
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        if config:
            (tmp_path / name / "config.json").write_text(json.dumps(config))
    cells = [replace(Cell("dense", platform, "gsm8k", "bfloat16"), **changes) for changes, _ in cases]
    answers = ask_backends([replace(cell, model=str(tmp_path / cell.model)) for cell in cells], "9.0")

    def fits(answer, expected):
        if expected is UNKNOWN:
            return answer.unknown and not answer.refusal
        return answer == BackendAnswer() if expected is ACCEPTED else expected in (answer.refusal or "")

    assert [(case[0], found) for case, found in zip(cases, answers, strict=True) if not fits(found, case[1])] == []


def test_an_engine_that_cannot_be_asked_refuses_nothing(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken build')")
    cell = Cell("any/model", "gpu", "gsm8k", backend="FLASH_ATTN", block_size=24, python=sys.executable)
    cells = [replace(cell, env={"PYTHONPATH": str(tmp_path)}), replace(cell, python=str(tmp_path / "no-python"))]
    assert declared_refusals(cells, "9.0") == declared_refusals(cells, None) == [None, None]
    assert "a broken build" in ask_backends(cells, "9.0")[0].unknown
