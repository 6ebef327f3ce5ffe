"""Draft models in a real vLLM."""

import shlex
import subprocess
import sys

import pytest

from benchmarks.edits.deployment import small_cell
from benchmarks.edits.drafts import DELTA_NET_FIX, DRAFT_MODEL_FIX, EAGLE_V1, EDITS, V1_FIX
from benchmarks.edits.edit import write_edited_vllm

pytestmark = [pytest.mark.engine, pytest.mark.long]


def verify(cli, tmp_path, overrides, edit=None):
    words = ["platform=cpu", f"runs_dir={tmp_path}/runs", f"reports_dir={tmp_path}/reports", *shlex.split(overrides)]
    if edit:
        write_edited_vllm(edit, tmp_path / "edited")
        words.append(f"engine.env.PYTHONPATH={tmp_path}/edited")
    code, output, error = cli("verify", *words)
    return code, output + error


@pytest.mark.parametrize(
    ("method", "runner", "edit"),
    [("eagle", "v2", None), ("eagle3", "v2", None), ("mtp", "v1", V1_FIX), ("draft_model", "v1", None)],
)
def test_healthy_drafts_pass(cli, tmp_path, method, runner, edit):
    cell = small_cell("mha-32", f"speculation={method} runner={runner} chunk_size=64")
    code, output = verify(cli, tmp_path, cell, edit)
    assert code == 0, output


def test_a_wrong_token_at_the_end_of_a_chunk_is_caught(cli, tmp_path):
    code, output = verify(cli, tmp_path, EDITS[0].overrides, EDITS[0])
    assert code == 1 and "draft model" in output, output
    (script,) = (tmp_path / "runs").rglob("replay.py")
    replayed = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert replayed.returncode == 1 and "the draft model's token is wrong" in replayed.stdout, replayed


def test_the_released_v1_runner_fails_in_the_way_that_is_known(cli, tmp_path):
    code, output = verify(cli, tmp_path, f"{EAGLE_V1} known_failures=builtin")
    assert code == 3 and "Known failure still fails" in output, output


@pytest.mark.parametrize("fix", [DRAFT_MODEL_FIX, DELTA_NET_FIX], ids=lambda fix: fix.name)
def test_a_released_bug_fails_its_cell_until_it_is_fixed(cli, tmp_path, fix):
    assert verify(cli, tmp_path / "released", fix.overrides)[0] == 1
    code, output = verify(cli, tmp_path, fix.overrides, fix)
    assert code == 0, output
