"""The GitHub workflows: actionlint's word on them, and the nightly one's own shell."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.config.grid import expand

ROOT = Path(__file__).parents[2]
WORKFLOWS = {path.stem: path for path in (ROOT / ".github" / "workflows").glob("*.yml")}


def steps_of(name):
    jobs = yaml.safe_load(WORKFLOWS[name].read_text())["jobs"]
    return [step for job in jobs.values() for step in job["steps"]]


def test_actionlint_accepts_the_workflows():
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv-tools" / "bin")])
    if not (actionlint := shutil.which("actionlint", path=path)):
        pytest.skip("actionlint is not installed; .ci/run installs it")
    command = [actionlint, "-config-file", ROOT / ".github" / "actionlint.yaml", WORKFLOWS["ci"], WORKFLOWS["nightly"]]
    command.append(ROOT / "docs" / "examples" / "plugin-workflow.yml")
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_expression_is_expanded_into_a_shell(name):
    assert [step["run"] for step in steps_of(name) if "${{" in step.get("run", "")] == []


def test_the_night_keeps_its_state_outside_the_checkout_and_its_input_as_text(tmp_path):
    (step,) = (step for step in steps_of("nightly") if "make nightly" in step.get("run", ""))
    (tmp_path / "Makefile").write_text("nightly:\n\t@printenv NIGHTLY_RUNS_DIR NIGHTLY_VLLM; echo $(ARGS)\n")
    given = "$(shell touch made) `touch made` '; touch made"
    env = dict.fromkeys(step["env"], "") | {"NIGHTLY_VLLM": given, "OTHER_BRANCH": "true", "HOME": "/home/a runner"}
    done = subprocess.run(
        ["bash", "-ec", step["run"]], env=env | {"PATH": os.environ["PATH"]}, cwd=tmp_path, capture_output=True
    )
    assert done.stdout.decode().splitlines() == ["/home/a runner/kvharness-runs", given, "--trial"]
    assert not (tmp_path / "made").exists()
    assert expand(["experiment=nightly"]).config.budget_minutes + 30 < step["timeout-minutes"] <= 360


def test_kvcached_is_installed_before_the_night():
    commands = [step.get("run", "").strip().rpartition("\n")[2] for step in steps_of("nightly")]
    assert commands.index("make kvcached") < commands.index('make nightly ARGS="$flags"')


@pytest.mark.parametrize("name", WORKFLOWS)
def test_whatever_follows_the_night_runs_after_a_failure_too(name):
    steps = steps_of(name)
    after = steps[next(at for at, step in enumerate(steps) if "make nightly" in step.get("run", "")) + 1 :]
    assert any("upload-artifact" in step.get("uses", "") for step in after)
    assert all(step["if"].startswith("always()") for step in after)
