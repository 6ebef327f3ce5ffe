"""`verify --url` on a real vLLM that has none of our help: no poison, no cues and no development routes."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from benchmarks.edits.clients import CELL, OF_ANY_SERVER
from benchmarks.edits.edit import write_edited_vllm
from harness.config.grid import expand
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.plugin.settings import SERVES_TRACER

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture
def verified(cli, launchers, tmp_path):
    @contextmanager
    def serve_and_verify(*overrides):
        lines = ["platform=cpu", *CELL.split(), "engine.max_model_len=512", "engine.pool_tokens=4096", *overrides]
        engine = tracer_engine(serve_command(expand(lines, verify=True).entries[0].cell), layers=2)
        engine.write_model()
        env = {name: value for name, value in engine.command.env.items() if name != SERVES_TRACER}
        with serve(replace(engine.command, env=env), launchers, tmp_path / "server.log", Timeouts()) as deployment:
            url = deployment.endpoint.url
            flags = ["--url", url, "--tracer", engine.command.model, "--out", tmp_path / "replay", "--json"]
            code, output, _ = cli("verify", *flags)
            result = json.loads(output)
            print(result["reason"], result["finding"], result["checked"], result["note"], result["not_covered"])
            yield code, result

    return serve_and_verify


def test_the_released_vllm_passes_with_every_option_and_state(verified, tmp_path):
    with verified() as (code, result):
        assert (code, result["not_covered"]) == (0, ["these options of a request: logprob_token_ids"])
    assert not any(route in (tmp_path / "server.log").read_text() for route in ("POST /pause", "POST /sleep"))


@pytest.mark.parametrize("edit", OF_ANY_SERVER, ids=lambda edit: edit.name)
def test_a_bug_that_only_real_clients_meet_is_caught_and_replays(verified, tmp_path, edit):
    write_edited_vllm(edit, tmp_path / "edited")
    with verified(f"engine.env.PYTHONPATH={tmp_path}/edited") as (code, result):
        assert code == 1
        assert subprocess.run([sys.executable, "-I", result["tracer"]["replay"]]).returncode == 1
