"""The project as others install it. `pytest -m install` makes fresh environments, which takes minutes."""

import ast
import json
import os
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
NEEDS_EXTRA = [
    (("harness/plugin/", "harness/kv/", "harness/engine/transformers_reference.py", "harness/models/tiny.py"), "vllm"),
    (("harness/engine/transformers_reference.py", "harness/models/", "harness/plugin/sizing/"), "plan"),
    ("harness/sweep/workers/cluster.py", "ray"),
    ("kvharness/pytest_plugin.py", "dev"),
]
THEIR_TESTS = """
import sys

import pytest


def test_the_plugin_has_loaded_none_of_the_harness():
    assert "kvharness.pytest_plugin" in sys.modules and "harness" not in sys.modules


def test_both_packages_and_the_fixture(assert_sweep_passes):
    import harness, kvharness

    assert "site-packages" in harness.__file__ and "site-packages" in kvharness.__file__
    assert all(getattr(kvharness, name) for name in kvharness.__all__)
    assert "regression" in kvharness.load_run("runs/stored")._repr_html_()
    with pytest.raises(kvharness.UsageError, match="has no vLLM"):
        assert_sweep_passes(platform="cpu")
"""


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
    sources = {"kvharness": ROOT / "kvharness", "harness": ROOT / "harness", "harness/conf": ROOT / "conf"}
    wanted = {
        f"{place}/{path.relative_to(folder)}"
        for place, folder in sources.items()
        for path in folder.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith(("harness/", "kvharness/"))} == wanted
        archive.extractall(tmp_path / "site")
    assert {"harness/conf/config.yaml", "harness/report/templates/report.css", "harness/evals/words.txt"} <= wanted
    assert {"kvharness/py.typed", "harness/py.typed"} <= wanted
    (tmp_path / "site" / "harness" / "conf" / "timing" / "none.yaml").rename(
        tmp_path / "site" / "harness" / "conf" / "timing" / "unpacked.yaml"
    )
    words = ("sweep", "--dry-run", "platform=cpu", "timing=unpacked", *own_folder(tmp_path))
    assert "8 cells" in run(sys.executable, "-m", "harness", *words, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def imported_by(path):
    """The top-level modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    """vLLM and lm-eval bring many libraries along, which would hide that one was never declared."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    providers = metadata.packages_distributions()

    def undeclared(path, lines):
        declared = {canonicalize_name(Requirement(line).name) for line in lines}
        modules = set(imported_by(path)) - {"harness", "kvharness", *sys.stdlib_module_names}
        return {name for name in modules if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))}

    missing = {}
    for path in [*ROOT.glob("harness/**/*.py"), *ROOT.glob("kvharness/*.py")]:
        name = str(path.relative_to(ROOT))
        lines = list(project["dependencies"])
        for prefix, extra in NEEDS_EXTRA:
            if name.startswith(prefix):
                lines += extras[extra]
        if modules := undeclared(path, lines):
            missing[name] = modules
    assert missing == {}


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_full_install_sweeps(install, wheel, tiny_model, tmp_path, source):
    """The git URL gives the last commit, without changes to the working tree."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    kvharness = install(f"{wheel}[vllm]" if source == "wheel" else f"kvharness[vllm] @ git+{ROOT.as_uri()}@{commit}")
    assert json.loads(run(kvharness, "doctor", "--json", cwd=tmp_path))["can_run"]["sweep platform=cpu"]
    assert "8 cells" in run(kvharness, "sweep", "--dry-run", "platform=cpu", cwd=tmp_path)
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
    assert "stored" in says("history", expect=3)
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    (tmp_path / "typed.py").write_text("import kvharness\nkvharness.load_run(3)\nkvharness.sweep().stauts\n")
    install("pytest")
    assert "2 passed" in run(kvharness.with_name("pytest"), "test_theirs.py", cwd=tmp_path)
    mypy = (sys.executable, "-m", "mypy", "--python-executable", kvharness.with_name("python"), "typed.py")
    assert "Found 2 errors" in run(*mypy, cwd=tmp_path, expect=1)
    with mock_server(lambda *_: [event("#### 4", "stop")]) as url:
        options = ("--dataset", "builtin-word-problems", "--shared-shots", "--limit", 8)
        assert "on 8 questions" in says("check", url, "--against", url, *options, expect=3)

    shape = ROOT / "benchmarks" / "shapes" / "qwen3-next-80b-a3b.json"
    assert f"{wheel}[plan]" in says("plan", shape, expect=2)
    install(f"{wheel}[plan]")
    assert "544" in says("plan", shape)
    (tmp_path / "gemma2.json").write_text('{"model_type": "gemma2"}')
    assert "did not confirm" in says("plan", "gemma2.json")
