"""Holds the oracle against llama.cpp, which shares no code with vLLM. `make test-long` installs it."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvharness

pytestmark = pytest.mark.long

INSTALLED = Path(__file__).parents[2] / ".venv-llama" / "bin"
PLAIN = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}


@contextmanager
def llama_server(command, log):
    """Runs the command that `kvharness tracer` printed, on a private socket."""
    program = shutil.which("llama-server", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
    assert program, "llama-server is missing; `make test-long` installs it"
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        socket = f"{folder}/llama.sock"
        arguments = [program, *command[1:], "--host", socket, "--threads", "1", "--offline"]
        server = subprocess.Popen(arguments, stdout=output, stderr=output)
        try:
            while "server is listening" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"unix:{socket}"
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def verify(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(config, *flags):
        Path("config.json").write_text(json.dumps(config))
        written = kvharness.tracer("config.json", "tracer", dtype="float16", gguf=True)
        command = [*shlex.split(written.details["serve"]), "--cache-prompt", *flags]
        with llama_server(command, tmp_path / "llama.log") as url:
            code, output, _ = cli("verify", "--url", url, "--tracer", "tracer", "--concurrency", "8", "--json")
        result = json.loads(output)
        print(result["reason"])
        return code, result["reason"]

    return run


@pytest.mark.parametrize("config", [PLAIN, PLAIN | YARN], ids=["plain", "yarn"])
def test_it_passes_without_flash_attention(verify, config):
    code, reason = verify(config, "--flash-attn", "off")
    assert code == 0
    assert "loses precision" not in reason


def test_its_flash_attention_passes_and_is_said_to_lose_precision(verify):
    code, reason = verify(PLAIN, "--flash-attn", "on")
    assert code == 0
    assert "loses precision" in reason


def test_its_flash_attention_loses_none_on_values_in_bfloat16(verify):
    """llama.cpp adds values in float16 only if the cache holds them so. This shows that the sums are the cause."""
    code, reason = verify(PLAIN, "--flash-attn", "on", "--cache-type-v", "bf16")
    assert code == 0
    assert "loses precision" not in reason


def test_a_small_mistake_is_caught_under_the_lost_precision(verify):
    code, _ = verify(PLAIN, "--flash-attn", "on", "--rope-freq-scale", "0.9999")
    assert code == 1
