import pytest

from harness.core.cell import Cell
from harness.engine.command import serve_command
from harness.engine.interpreted import is_interpreted, too_slow_for_questions


@pytest.mark.parametrize(
    ("source", "interpreted"),
    [
        ("from harness.plugin.cpu.backends import SdpaBackend", False),
        ("from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend", True),
        ("from .kernels import attend", True),
    ],
)
def test_a_backend_of_your_own_is_interpreted_if_it_reaches_a_triton_kernel(tmp_path, monkeypatch, source, interpreted):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = tmp_path / "mine"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit('imported')")
    (package / "kernels.py").write_text("import triton\n@triton.jit\ndef attend(): pass")
    (package / "backend.py").write_text(source)
    cell = Cell("model", "cpu", "gsm8k", backend="mine.backend.Backend", env={"PYTHONPATH": str(tmp_path)})
    assert is_interpreted(serve_command(cell)) == interpreted


@pytest.mark.parametrize(("key", "value"), [("backend", "TRITON_ATTN"), ("runner", "v2")])
def test_questions_for_interpreted_kernels_point_to_verify(key, value):
    assert f"`kvharness verify {key}={value}`" in too_slow_for_questions(Cell("model", "cpu", "gsm8k", **{key: value}))
    assert too_slow_for_questions(Cell("model", "cpu", "tracer", **{key: value})) is None
    assert too_slow_for_questions(Cell("model", "gpu", "gsm8k", **{key: value})) is None
