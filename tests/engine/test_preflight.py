"""Refusals before launch, from the installed vLLM's real backend classes and a config.json alone."""

import json
import sys
from dataclasses import replace

import pytest

from harness.core.cell import Cell, Extension
from harness.doctor.self_test_cells import healthy_cell
from harness.engine.preflight import BackendAnswer, ask_backends, declared_refusals
from harness.models import tiny
from tests.conftest import FIXTURES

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
SINKS = DENSE | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "head_dim": 64, "sliding_window": 128}
CONFIGS = {
    "dense": DENSE,
    "narrow": DENSE | {"head_dim": 16},
    "odd": DENSE | {"head_dim": 96},
    "hybrid": HYBRID,
    "sinks": SINKS,
    "mla": json.loads((FIXTURES / "configs" / "deepseek-v2-lite" / "config.json").read_text()),
    "missing": None,
}
# Backends of a user's own, which the engine's Python finds on its path.
OWN_BACKENDS = """
from vllm.v1.attention.backends.flashinfer import FlashInferBackend
class AnyHead(FlashInferBackend):
    get_supported_head_sizes = classmethod(lambda cls: [])
class LooksItself(FlashInferBackend):
    supports_combination = classmethod(lambda cls, *_: "my_kernels is not installed")
"""
NO_XQA = ("--attention-config.use_trtllm_attention=false",)
KVCACHED = Extension("kvcached", packages=("no-such-package",))
SPLIT = "a padded page cannot be split"
ACCEPTED, UNKNOWN, LACKS_LIBRARY = object(), object(), object()

ON_A_GPU = [
    *(({"backend": name}, ACCEPTED) for name in ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")),
    ({"backend": "FLASH_ATTN", "block_size": 48, "padding": "align"}, ACCEPTED),
    ({"backend": "FLASH_ATTN", "block_size": 24}, "FLASH_ATTN declares: block_size not supported"),
    ({"backend": "FLASH_ATTN", "args": ("--block-size=24",)}, "block_size not supported"),
    ({"backend": "FLASH_ATTN", "dtype": "float32"}, "dtype not supported"),
    ({"backend": "FLASH_ATTN", "kv_cache_dtype": "fp8"}, LACKS_LIBRARY),
    ({"backend": "FLASH_ATTN", "kv_cache_dtype": "fp8", "block_size": 24}, "declares: block_size not supported"),
    ({"backend": "FLASH_ATTN", "model": "sinks"}, LACKS_LIBRARY),
    ({"backend": "TRITON_ATTN", "model": "sinks"}, ACCEPTED),
    ({"backend": "FLEX_ATTENTION", "model": "sinks"}, "attention sinks not supported"),
    ({"backend": "FLASHINFER", "model": "sinks", "args": NO_XQA}, "attention sinks not supported"),
    ({"backend": "FLASHMLA"}, "non-MLA not supported"),
    ({"backend": "TRITON_ATTN", "extensions": (KVCACHED,)}, LACKS_LIBRARY),
    ({"backend": "own.LooksItself"}, LACKS_LIBRARY),
    ({"backend": "own.AnyHead", "model": "odd", "padding": "align"}, "XQA kernel needs a block stride in whole heads"),
    ({"backend": "own.AnyHead", "model": "odd", "padding": "align", "args": NO_XQA}, ACCEPTED),
    ({"backend": "own.AnyHead", "model": "odd", "padding": "double"}, ACCEPTED),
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
# vLLM builds each of these models once, to find its kinds of cache.
TRACERS_ON_A_GPU = [
    ({"backend": "FLEX_ATTENTION", "model": "sinks", "dataset": "tracer"}, "attention sinks not supported"),
    ({"backend": "FLASHINFER", "model": "sinks", "dataset": "tracer"}, ACCEPTED),
    ({"backend": "TRITON_MLA", "model": "mla", "dataset": "tracer"}, ACCEPTED),
    ({"backend": "TRITON_ATTN", "model": "mla", "dataset": "tracer"}, "MLA not supported"),
    ({"backend": "FLASHMLA", "model": "mla", "dataset": "tracer"}, LACKS_LIBRARY),
    ({"backend": "FLASH_ATTN_MLA", "model": "mla", "dataset": "tracer"}, LACKS_LIBRARY),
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


@pytest.mark.parametrize(
    ("platform", "cases"),
    [("gpu", ON_A_GPU), ("cpu", ON_A_CPU), pytest.param("gpu", TRACERS_ON_A_GPU, marks=pytest.mark.long)],
)
def test_backends_answer_without_weights_or_a_gpu(tmp_path, monkeypatch, platform, cases):
    (tmp_path / "own.py").write_text(OWN_BACKENDS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        if config:
            (tmp_path / name / "config.json").write_text(json.dumps(config))
    cells = [replace(Cell("dense", platform, "gsm8k", "bfloat16"), **changes) for changes, _ in cases]
    cells = [replace(cell, model=str(tmp_path / cell.model)) for cell in cells]
    if cases is TRACERS_ON_A_GPU:
        (tmp_path / "self-test").mkdir()
        for backend in ("FLASHINFER", "FLEX_ATTENTION", "TRITON_MLA"):
            cells.append(replace(healthy_cell(backend, "gpu", None, tmp_path / "self-test"), env={}))
            cases = [*cases, (f"the self-test's {backend}", ACCEPTED)]
    answers = ask_backends(cells, "9.0")

    def fits(answer, expected):
        if expected is LACKS_LIBRARY:
            return answer.lacks_library and "this machine lacks the library" in answer.unknown and not answer.refusal
        if expected is UNKNOWN:
            return answer.unknown and not answer.refusal
        return answer == BackendAnswer() if expected is ACCEPTED else expected in (answer.refusal or "")

    wrong = [f"{case[0]}: {found}" for case, found in zip(cases, answers, strict=True) if not fits(found, case[1])]
    assert not wrong, "\n".join(wrong)


def test_an_engine_that_cannot_be_asked_refuses_nothing(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken build')")
    cell = Cell("any/model", "gpu", "gsm8k", backend="FLASH_ATTN", block_size=24, python=sys.executable)
    cells = [replace(cell, env={"PYTHONPATH": str(tmp_path)}), replace(cell, python=str(tmp_path / "no-python"))]
    assert declared_refusals(cells, "9.0") == declared_refusals(cells, None) == [None, None]
    assert "a broken build" in ask_backends(cells, "9.0")[0].unknown


def test_verify_checks_its_tracers_and_leaves_an_earlier_report_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(DENSE | {"head_dim": 7}))
    code, output, _ = cli("verify", "--check", "platform=gpu", "model=model")
    assert code == 0
    assert "unsupported: no tracer mirrors this model" in output and "even rotary dimension" in output
    assert cli("verify", "--check", "--no-such-flag")[0] == cli("verify", "--check", "--url", "unused")[0] == 2
    assert not (tmp_path / "reports").exists()
