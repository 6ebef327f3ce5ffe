"""The commands that a failing `verify` offers, on real engines."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.core.settings import TracerSettings
from harness.diagnose.sources import source_of_cell

pytestmark = [pytest.mark.engine, pytest.mark.long]

CHECKOUT = Path(__file__).parents[2]
SMALL = "block_size=16 backend=sdpa engine.max_model_len=512 tracer.effort=0.3 tracer.preempt=false tracer.layers=2"


def shell(text, folder):
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for role in ("AUTHOR", "COMMITTER"):
        env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.com"}
    return subprocess.run(["bash", "-ec", text], cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


def offered(folder, start):
    """Returns the first command of the report's page that starts so."""
    page = (folder / "reports" / "verify" / "index.html").read_text()
    commands = map(html.unescape, re.findall(r'<div class="command"><pre>(.*?)</pre>', page))
    return next(command for command in commands if re.match(start, command))


def diagnosed(folder):
    run = shell(offered(folder, "kvharness diagnose") + " --minutes 60 --json", folder)
    assert run.returncode == 1
    return json.loads(run.stdout)


def test_the_bug_of_the_pull_request_page_explains_itself(tmp_path):
    _, make, _, scores = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs" / "pull-request.md").read_text(), re.DOTALL)
    assert shell(make, tmp_path).returncode == 0
    folder = tmp_path / "my-backend"
    assert shell("kvharness verify backend=mine.yaml block_size=16 padding=none", folder).returncode == 1

    (cell,) = json.loads((folder / "reports" / "verify" / "status.json").read_text())["cells"]
    assert "earlier requests" in cell["tracer"]["smallest"]
    case_file = folder / Path(cell["tracer"]["replay"]).with_name("case.json")
    case = json.loads(case_file.read_text())
    case_file.write_text(json.dumps(case | {"attempts": case["attempts"][:1]}))  # The smallest case has to do it alone.
    replay = offered(folder, "python ")
    assert shell(replay, folder).returncode == 1

    assert diagnosed(folder)["needs"] == ["high block ids"]
    rerun = offered(folder, r"kvharness verify (?!backend=mine.yaml block_size=16 padding=none$)")
    assert shell(rerun, folder).returncode == 1

    shell(scores.splitlines()[1], folder)
    assert shell(replay, folder).returncode == 0


def test_a_known_kind_is_named_and_its_bundle_replays(tmp_path):
    assert shell(f"kvharness verify {SMALL} padding=align fault=padded-page-stride", tmp_path).returncode == 1
    subject = source_of_cell(next(tmp_path.glob("runs/verify/cells/*"))).tracer
    assert subject.stored and subject.settings == TracerSettings(layers=2, effort=0.3, preempt=False)
    found = diagnosed(tmp_path)
    assert (found["method"], found["requests"], found["settings"]) == ("tracer", 1, ["KVHARNESS_PADDING=align"])
    assert (found["needs"][0], found["suspects"][0]["kind"]) == ("padding", "padded-page-stride")
    assert subprocess.run([sys.executable, Path(found["bundle"], "replay.py")], cwd=tmp_path).returncode == 1
