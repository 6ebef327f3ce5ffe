import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from rich.console import Console

from harness.cli.main import main
from harness.config.grid import expand, literal
from harness.engine.launchers import HOUSE_ENV, Launchers
from harness.sweep.main import run_sweep

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_CELL = ("backend=auto", "block_size=auto", "padding=none")
FIXTURES = Path(__file__).parent / "fixtures"

MAKE_TINY_MODEL = f"""
import sys, torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
tokenizer = AutoTokenizer.from_pretrained("{SMALL_MODEL}")
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=2048, initializer_range=0.15, tie_word_embeddings=True,
)
LlamaForCausalLM(config).save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])
"""

settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def cli(capsys):
    """Runs the command in this process: exit code, standard output, standard error."""

    def run(*args):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        return (code, *capsys.readouterr())

    return run


@pytest.fixture
def stored_run(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "runs" / "stored")


@pytest.fixture(scope="session")
def launchers():
    with Launchers() as shared, pytest.MonkeyPatch.context() as patch:
        # A launcher serves one environment, and this variable changes with every test.
        patch.setitem(HOUSE_ENV, "PYTEST_CURRENT_TEST", "")
        yield shared


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights: vLLM serves it in milliseconds, and every cached token moves its logprobs."""
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([sys.executable, "-c", MAKE_TINY_MODEL, folder], check=True)
    return folder


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("wörk space")


@pytest.fixture(scope="session")
def quick(tiny_model, workspace):
    """The overrides for one cell of the tiny model on the CPU platform, with probes and without its tracer."""
    folders = [literal("runs_dir", workspace / "runs"), literal("reports_dir", workspace / "reports")]
    short = ["dataset=builtin-word-problems", "limit=4", "accuracy.max_tokens=12", "timing=none"]
    return ["platform=cpu", literal("model", tiny_model), *folders, *short, *ONE_CELL, "tracer.enabled=false"]


@pytest.fixture(scope="session")
def sweep(launchers, quick):
    """A real sweep: by default that one cell."""

    def run(*overrides):
        grid = expand(overrides, implied=quick)
        return run_sweep(grid, Console(file=io.StringIO()), launchers)

    return run
