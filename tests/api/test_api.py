import ast
import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest

import kvharness
from harness.api.isolation import isolated
from harness.api.overrides import override_lines
from harness.api.verdicts import verdict_result
from harness.config.grid import expand
from harness.verdict.records import Verdict
from tests.conftest import FIXTURES
from tests.mock_server import event, mock_server
from tests.replayed_sweep import BROKEN, HEALTHY, ONE_CELL

STORED = FIXTURES / "format-1"
QWEN = FIXTURES.parents[1] / "benchmarks" / "shapes" / "qwen3-next-80b-a3b.json"


def cells_of(**keys):
    (group,) = expand([*ONE_CELL, *override_lines(keys)]).groups
    return [member.cell for member in group.entries]


def test_type_checkers_the_docs_and_the_package_know_the_same_names():
    imports = ast.walk(ast.parse(Path(kvharness.__file__).read_text()))
    typed = {alias.asname for alias in imports if isinstance(alias, ast.alias) and alias.asname}
    assert typed == set(kvharness.__all__)
    page = (FIXTURES.parents[1] / "docs" / "api.md").read_text()
    for name in kvharness.__all__:
        assert getattr(kvharness, name).__doc__
        assert f"`{name}(" in page or f"`kvharness.{name}`" in page


def test_a_list_sweeps_an_axis_unless_the_key_takes_a_list():
    assert [cell.block_size for cell in cells_of(block_size=range(16, 49, 16))] == [16, 32, 48]
    flags = ("--hf-overrides", '{"a": [true, 1.10]}')
    assert [cell.args for cell in cells_of(engine={"args": flags})] == [flags]
    assert [cell.args for cell in cells_of(engine={"args": [[], flags]})] == [(), flags]
    config = expand(override_lines({"limit": None, "timing": {"concurrency": [1, 2]}, "early_stop": False})).config
    assert (config.limit, config.timing.concurrency, config.early_stop) == (None, [1, 2], False)


@pytest.mark.parametrize("text", ["a,b", "${oc.env:HOME}", 'it\'s "x" \\', "null", "007", "range(1,3)", "[é]", " x=y "])
def test_a_keywords_text_arrives_as_it_is(text):
    assert [cell.env["A"] for cell in cells_of(engine={"env": {"A": text}})] == [text]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kvharness.sweep(["backend=paged"]), "each a string"),
        (lambda: kvharness.sweep(backend=[]), "empty list"),
        (lambda: kvharness.sweep(backend=object()), "backend: expected text"),
        (lambda: kvharness.sweep(block_size=range(10**12)), "more values than the limit"),
        (lambda: kvharness.sweep(engine={"env": {"A=B": 1}}), "a key holds only"),
        (lambda: kvharness.sweep(config_dir=3), "config_dir"),
        (lambda: kvharness.load_run(), "missing a required argument"),
        (lambda: kvharness.load_run(None), "run_dir"),
        (lambda: kvharness.load_run("a\0b"), "expected a path"),
        (lambda: kvharness.load_run("x" * 5000), "xxx"),
        (lambda: kvharness.load_run("~nobody-at-all/run"), "nobody-at-all"),
        (lambda: kvharness.compare(STORED, STORED, margn=1), "unexpected keyword argument .margn"),
        (lambda: kvharness.compare(STORED, STORED, margin="wide"), "margin: .* number"),
        (lambda: kvharness.compare(STORED, STORED, require="speed"), "unknown require"),
        (lambda: kvharness.check("no address", STORED), "URL looks like"),
        (lambda: kvharness.check("no address", STORED, limit=1.5), "limit: .* integer"),
        (lambda: kvharness.diagnose(), "either"),
        (lambda: kvharness.diagnose(STORED, serve="vllm serve m"), "either"),
        (lambda: kvharness.history([STORED]), "expected a path"),
        (lambda: kvharness.history(STORED, since="soon"), "not a date"),
        (lambda: kvharness.plan(QWEN, dtype="int3"), "unknown dtype"),
        (lambda: kvharness.plan(QWEN, lengths=[]), "--lengths"),
    ],
)
def test_bad_input_raises_the_one_error(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kvharness.UsageError, match=message):
        call()


def test_a_result_keeps_its_cells_and_a_refusal_withdraws_its_report(replayed):
    status_file = Path("reports/default/status.json")
    replayed.cell = BROKEN
    broken = kvharness.sweep(*ONE_CELL)
    replayed.cell = HEALTHY
    healthy = kvharness.sweep(*ONE_CELL, remeasure=True)
    assert list(broken.cells.status) == ["pass", "regression"]
    assert not broken and healthy
    assert healthy.details == json.loads(status_file.read_text())
    assert kvharness.load_run(healthy.run_dir).cells.equals(healthy.cells)
    with pytest.raises(kvharness.UsageError):
        kvharness.sweep(*ONE_CELL, backend=[])
    assert json.loads(status_file.read_text())["exit_code"] == 2


def test_a_caught_canary_is_no_failure_and_quiet_prints_nothing(replayed, capsys):
    replayed.cell = iter([HEALTHY, BROKEN]).__next__
    result = kvharness.sweep(*ONE_CELL, canary="kernel-block-size", quiet=True)
    assert list(result.cells.status[result.cells.canary]) == ["regression"]
    result.assert_passed()
    assert capsys.readouterr().out == ""


def test_details_are_what_the_command_prints(cli):
    code, output, _ = cli("compare", STORED, STORED, "--json")
    result = kvharness.compare(str(STORED), STORED)
    assert (code, output) == (result.exit_code, json.dumps(result.details) + "\n")


def test_a_notebook_shows_text_as_text():
    markup = "<script>alert(1)</script>\ud800"
    page = verdict_result({markup: Verdict("error", markup)})._repr_html_()
    assert "<table" in page and "<script" not in page
    assert page.encode().count(b"&lt;script&gt;") == 3
    assert "kernel-block-size" in kvharness.load_run(STORED)._repr_html_()


def test_a_running_loop_carries_on_after_a_call():
    async def notebook_cell(url):
        loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        waiting = asyncio.create_task(asyncio.sleep(0, "done"))
        result = kvharness.check(url, url, dataset="builtin-word-problems", limit=2, shared_shots=True)
        assert asyncio.get_running_loop() is loop and asyncio.current_task() is task
        return result.cells.n[0], await waiting

    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    with mock_server(lambda *_: [event("#### 4", "stop")]) as url, ThreadPoolExecutor() as pool:
        assert asyncio.run(notebook_cell(url)) == (2, "done")
        assert pool.submit(asyncio.run, notebook_cell(url)).result() == (2, "done")
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_an_interrupt_reaches_the_work_inside_a_running_loop():
    stopped = []

    async def measure():
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    async def notebook_cell():
        with pytest.raises(KeyboardInterrupt), isolated():
            asyncio.run(measure())

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    loop = asyncio.new_event_loop()  # As a kernel's loop, this one has no handler of its own.
    try:
        loop.run_until_complete(notebook_cell())
    finally:
        loop.close()
        signal.signal(signal.SIGINT, previous)
    assert stopped


def test_a_secret_of_a_serve_command_does_not_stay_in_the_environment(tmp_path):
    (tmp_path / "a file").touch()
    environment = dict(os.environ)
    with pytest.raises(kvharness.UsageError, match="a file"):
        kvharness.diagnose(serve="HF_TOKEN=hush vllm serve model", out=tmp_path / "a file")
    assert dict(os.environ) == environment


def test_a_hydra_application_keeps_its_own_state(tmp_path):
    (tmp_path / "mine.yaml").write_text("rate: 3")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert kvharness.sweep(*ONE_CELL, dry_run=True).status == "planned"
        assert hydra.compose("mine").rate == 3
