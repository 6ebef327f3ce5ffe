"""The examples of docs/api.md, run as they stand. The tests supply the files, servers and model that they name."""

import asyncio
import doctest
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import kvharness
from harness.config.grid import literal
from tests.analysis.test_compare import rows
from tests.conftest import FIXTURES, write_jsonl
from tests.mock_server import event, mock_server

ROOT = Path(__file__).parents[2]
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / "api.md").read_text(), re.M | re.S))
WITH_ENGINE = ("Run a sweep", "Diagnose its failure")
WITHOUT_ENGINE = [title for title, text in SECTIONS.items() if ">>>" in text and title not in WITH_ENGINE]
PYTEST_EXAMPLE = re.search(r"```python\n(.*?)```", SECTIONS["Test your backend with pytest"], re.S)[1]


def run_examples(text):
    examples = doctest.DocTestParser().get_doctest(text, {"kvharness": kvharness}, "api.md", None, 0)
    differences = []
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples, out=differences.append)
    assert outcome.attempted and not outcome.failed, "".join(differences)


@pytest.fixture
def on_the_tiny_model(tiny_model, tmp_path, monkeypatch):
    short = ("dataset=builtin-word-problems", "limit=4", "accuracy.max_tokens=12", "timing=none")
    tiny_sweep = partial(kvharness.sweep, "platform=cpu", literal("model", tiny_model), *short)
    monkeypatch.setattr(kvharness, "sweep", tiny_sweep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("title", WITHOUT_ENGINE)
def test_examples_without_an_engine(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "format-1", "runs/main")
    write_jsonl(Path("base.jsonl"), rows(300))
    write_jsonl(Path("new.jsonl"), rows(280))
    Path("Qwen3-Next-80B-A3B-Instruct").mkdir()
    shutil.copy(ROOT / "benchmarks/shapes/qwen3-next-80b-a3b.json", "Qwen3-Next-80B-A3B-Instruct/config.json")
    with mock_server(lambda *_: [event("#### 4", "stop")]) as url:
        run_examples(re.sub(r"http://[\d.:]+", url, SECTIONS[title]))


@pytest.mark.engine
@pytest.mark.long
def test_the_sweep_example_inside_an_event_loop_in_a_thread(on_the_tiny_model):
    async def notebook_cell():
        run_examples(SECTIONS["Run a sweep"])

    environment = dict(os.environ)
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, notebook_cell()).result()
    assert dict(os.environ) == environment


@pytest.mark.engine
@pytest.mark.long
def test_the_diagnose_example(on_the_tiny_model):
    run_examples("".join(SECTIONS[title] for title in WITH_ENGINE))


@pytest.mark.engine
@pytest.mark.long
def test_the_pytest_example(on_the_tiny_model, assert_sweep_passes, tmp_path, monkeypatch):
    backend = "from harness.plugin.cpu.backends import PagedBackend\nclass MyBackend(PagedBackend): pass"
    (tmp_path / "my_package.py").write_text(backend)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    example = {}
    exec(PYTEST_EXAMPLE, example)
    example["test_my_backend"](assert_sweep_passes)
