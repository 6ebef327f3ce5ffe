"""The command that a failing `verify` prints, on real engines."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.api.verify import as_sweep
from harness.config.grid import literal
from harness.report.status import status_json

pytestmark = [pytest.mark.engine, pytest.mark.long]

SMALL = ("dtype=bfloat16", "engine.max_model_len=512", "engine.pool_tokens=4096", "engine.args='--max-num-seqs 40'")
CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def diagnosed(sweep, cli):
    def run(*overrides):
        verified = sweep(*as_sweep(*SMALL), *overrides)
        program, *arguments = shlex.split(json.loads(status_json(verified))["next"])
        code, output, _ = cli(*arguments, "--minutes", "60", "--json")
        assert (program, code) == ("kvharness", 1)
        return json.loads(output)

    return run


def test_a_known_kind_is_named_and_its_bundle_replays(diagnosed):
    found = diagnosed("name=verify-padded", "padding=align", "fault=padded-page-stride")
    assert (found["method"], found["requests"], found["settings"]) == ("tracer", 1, ["KVHARNESS_PADDING=align"])
    assert (found["needs"][0], found["suspects"][0]["kind"]) == ("padding", "padded-page-stride")
    assert subprocess.run([sys.executable, Path(found["bundle"], "replay.py")]).returncode == 1


def test_a_decode_bug_past_256_tokens_is_of_no_known_kind(diagnosed):
    backend = "tests.diagnose.late_decode.Backend"
    found = diagnosed("name=verify-late", f"backend={backend}", literal("engine.env.PYTHONPATH", CHECKOUT))
    assert (found["needs"], found["suspects"]) == (["a context over 256 tokens, in decode"], [])
    assert found["settings"] == [f"KVHARNESS_BACKEND={backend}"]
