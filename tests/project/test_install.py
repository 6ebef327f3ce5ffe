"""The project as others install it. `pytest -m install` makes fresh environments, which takes minutes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.analysis.test_compare import rows
from tests.conftest import ONE_CELL, write_jsonl
from tests.mock_server import event, mock_server

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv") or ROOT / ".venv-uv" / "bin" / "uv"
OWN_PRESET = "\ufeff# @package _global_\r\nname: own\r\nlimit: 2\r\nprobes: {enabled: false}\r\n"


def run(*command, cwd, expect=0, **variables):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == expect and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def own_folder(parent):
    (parent / "my cönf" / "experiment").mkdir(parents=True)
    (parent / "my cönf" / "experiment" / "own.yaml").write_text(OWN_PRESET)
    return "--config-dir", "my cönf", "experiment=own"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", folder, cwd=ROOT)  # By way of the sdist.
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path):
    """Makes an environment with the tested versions, and gives its `kvharness`."""

    def add(requirement):
        if not (tmp_path / "env").exists():
            run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
        pins = ("--constraint", ROOT / "requirements.txt")
        run(UV, "pip", "install", "--quiet", "--python", "env/bin/python", *pins, requirement, cwd=tmp_path)
        return tmp_path / "env" / "bin" / "kvharness"

    yield add
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


def test_the_wheel_holds_every_file_and_works_outside_the_checkout(wheel, tmp_path):
    sources = {"harness": ROOT / "harness", "harness/conf": ROOT / "conf"}
    wanted = {
        f"{place}/{path.relative_to(folder)}"
        for place, folder in sources.items()
        for path in folder.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("harness/")} == wanted
        archive.extractall(tmp_path / "site")
    assert {"harness/conf/config.yaml", "harness/report/templates/report.css", "harness/measure/words.txt"} <= wanted
    (tmp_path / "site" / "harness" / "conf" / "timing" / "none.yaml").rename(
        tmp_path / "site" / "harness" / "conf" / "timing" / "unpacked.yaml"
    )
    words = ("sweep", "--dry-run", "platform=cpu", "timing=unpacked", *own_folder(tmp_path))
    assert "8 cell(s)" in run(sys.executable, "-m", "harness", *words, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def test_a_light_install_brings_every_library_that_a_module_imports():
    """vLLM brings many libraries along, which hides here that one was never declared."""
    wanted = [(line, "") for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    brought = set()
    for line, extra in wanted:
        needed = Requirement(line)
        if not needed.marker or needed.marker.evaluate({"extra": extra}):
            name = canonicalize_name(needed.name)
            for chosen in {each for each in ("", *needed.extras) if (name, each) not in brought}:
                brought.add((name, chosen))
                wanted += [(inner, chosen) for inner in metadata.requires(name) or ()]
    offered = {"harness", *sys.stdlib_module_names}
    for name, _ in brought:
        offered |= {file.partition("/")[0] for file in (metadata.distribution(name).read_text("RECORD") or "").split()}
    in_engine = {"plugin", "kv", "transformers_reference.py"}
    sources = [path for path in ROOT.glob("harness/**/*.py") if not in_engine & set(path.relative_to(ROOT).parts)]
    statement = re.compile(r"^(?:from|import) (\w+)\S*(?: import | as |$)", re.MULTILINE)
    assert {name for path in sources for name in statement.findall(path.read_text())} - offered == set()


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_full_install_sweeps(install, wheel, tiny_model, tmp_path, source):
    """The git URL gives the last commit, without changes to the working tree."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    kvharness = install(f"{wheel}[vllm]" if source == "wheel" else f"kvharness[vllm] @ git+{ROOT.as_uri()}@{commit}")
    assert json.loads(run(kvharness, "doctor", "--json", cwd=tmp_path))["can_run"]["sweep platform=cpu"]
    assert "8 cell(s)" in run(kvharness, "sweep", "--dry-run", "platform=cpu", cwd=tmp_path)
    assert "[ray]" in run(kvharness, "sweep", "--dry-run", "launcher=ray", cwd=tmp_path, expect=2)
    quick = ("platform=cpu", f"model={tiny_model}", "dataset=builtin-word-problems", "accuracy.max_tokens=12")
    preset = ("experiment=smoke",) if source == "wheel" else (*own_folder(tmp_path), *ONE_CELL, "timing=none")
    run(kvharness, "sweep", *preset, *quick, "probes.enabled=true", cwd=tmp_path)
    report = tmp_path / "reports" / ("smoke" if source == "wheel" else "own")
    assert json.loads((report / "status.json").read_text())["status"] == "pass"


@pytest.mark.install
def test_a_light_install_reads_and_judges(install, wheel, stored_run, tmp_path):
    kvharness = install(wheel)

    def says(*words, expect=0):
        return run(kvharness, *words, cwd=tmp_path, expect=expect)

    heavy = [path.name for name in ("vllm", "torch", "transformers") for path in tmp_path.glob(f"env/lib/*/*/{name}")]
    assert heavy == []
    assert f"{wheel}[vllm]" in says("doctor")
    assert "has no vLLM" in says("sweep", "--dry-run", expect=2)
    base, new = (write_jsonl(tmp_path / f"{right}.jsonl", rows(right)) for right in (300, 280))
    assert "regression" in says("compare", base, new, expect=1)
    assert ": pass" in says("compare", stored_run, stored_run, expect=1)
    assert "index.html" in says("report", stored_run, "--out", "report", expect=1)
    assert "stored" in says("history")
    with mock_server(lambda *_: [event("#### 4", "stop")]) as url:
        options = ("--dataset", "builtin-word-problems", "--shared-shots", "--limit", 8)
        assert "on 8 questions" in says("check", url, "--against", url, *options, expect=3)

    shape = ROOT / "benchmarks" / "shapes" / "qwen3-next-80b-a3b.json"
    assert f"{wheel}[plan]" in says("plan", shape, expect=2)
    install(f"{wheel}[plan]")
    assert "544" in says("plan", shape)
