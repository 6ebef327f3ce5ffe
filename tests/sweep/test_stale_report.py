"""No report says pass while a later command is running, or after one was refused or failed."""

import errno
import json
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.analysis.judging import judge_run
from harness.report import unfinished, write
from harness.store.run import RunFolder
from harness.sweep import main as sweeping
from harness.sweep import runner
from tests.replayed_sweep import HEALTHY, ONE_CELL, STORED, ReplayedSweep

REPORT = Path("reports/green")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweep(cli, monkeypatch):
    return ReplayedSweep(cli, monkeypatch)


@pytest.fixture
def green(cli, sweep):
    """The files of the report of the stored run's baseline and healthy cell."""
    index = shutil.copytree(STORED, Path("runs/green")) / "run.json"
    manifest = json.loads(index.read_text())
    index.write_text(json.dumps(manifest | {"entries": manifest["entries"][:2], "command": "kvharness sweep"}))
    assert cli("report", "runs/green")[0] == 0
    return files(REPORT)


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def assert_no_verdict(report, cause):
    assert sorted(report) == ["index.html", "junit.xml", "status.json", "summary.md"]
    assert json.loads(report["status.json"])["status"] == "error"
    assert ElementTree.fromstring(report["junit.xml"]).get("errors") == "1"
    assert all(cause in text for text in report.values())


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("blok_size=16", "blok_size"),
        ("margin=-1", "margin"),
        ("dataset=absent.yaml", "absent.yaml"),
        ("against=runs/absent", "not a stored run"),
        ("engine.python=/absent/python", "not a working Python"),
        ("--config-dir=absent", "no such folder"),
        ("--no-such-flag", "unrecognized"),
    ],
)
def test_a_refused_sweep_leaves_its_cause_and_the_way_back(cli, sweep, green, override, cause):
    assert sweep("name=green", override) == 2
    assert_no_verdict(files(REPORT), cause)
    rebuild = shlex.split(files(REPORT)["summary.md"].splitlines()[-1].partition(": ")[2])
    assert rebuild[:2] == ["kvharness", "report"] and cli(*rebuild[1:])[0] == 0
    assert json.loads(files(REPORT)["status.json"])["status"] == "pass"


@pytest.mark.parametrize("wrong", ["--out=x", "limit=4", "--no-such-flag"])
def test_a_refused_verify(cli, green, wrong):
    report = REPORT.rename("reports/verify")
    assert cli("verify", "platform=cpu", wrong)[0] == 2
    assert_no_verdict(files(report), "refused")


def test_a_preset_that_no_longer_parses_still_names_its_report(sweep, green):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_bytes(b"\xef\xbb\xbfname: 'green' # Ours\r\nlimit: [\r\n")
    assert sweep("experiment=mine", "--config-dir=conf") == 2
    assert_no_verdict(files(REPORT), "mine.yaml")


@pytest.mark.parametrize("override", ["limit=many", "fault=none", "block_size=16,32"])
def test_a_refused_reproduction(cli, green, override):
    report = REPORT.rename("reports/reproduce-dirty-tail")
    assert cli("reproduce", "dirty-tail", "platform=cpu", override)[0] == 2
    assert_no_verdict(files(report), "refused")


@pytest.mark.parametrize("damaged", ["run.json", "cells/paged-b32-none-integrated-9eb4aff5/samples.jsonl"])
def test_a_refused_report(cli, green, damaged):
    Path("runs/green", damaged).write_text("{")
    assert cli("report", "runs/green")[0] == 2
    assert_no_verdict(files(REPORT), "damaged")


def test_what_does_not_own_the_report_leaves_it_alone(cli, sweep, green):
    assert sweep("name=green", "--dry-run") == 0
    assert sweep("name=green", "--check", "blok_size=16") == 2
    assert sweep("name=other", "blok_size=16") == 2
    assert sweep("name=../reports/green") == 2
    with RunFolder(Path("runs/green")).locked():
        assert sweep("name=green") == 2
        assert sweep("name=green", "blok_size=16") == 2
    assert files(REPORT) == green and list(Path("reports").iterdir()) == [REPORT]
    Path("index.html").write_text("someone's own")
    assert cli("report", "absent", "--out", ".")[0] == 2
    assert files(Path()) == {"index.html": "someone's own"}


def test_a_refused_report_changes_no_file_of_another_run_or_of_the_user(cli, green):
    assert cli("report", "reports/green")[0] == 2
    other = shutil.copytree("runs/green", Path("old/green"))
    manifest = json.loads((other / "run.json").read_text())
    (other / "run.json").write_text(json.dumps(manifest | {"started_at": "2020-01-01T00:00:00+00:00"}))
    shutil.rmtree(other / "exams")
    assert cli("report", other)[0] == 2
    assert files(REPORT) == green

    own = {"index.html": "Our kvharness results", "cells.csv": "cell,status"}
    Path("site").mkdir()
    for name, text in own.items():
        Path("site", name).write_text(text)
    code, _, error = cli("report", "runs/green", "--out", "site")
    assert (code, "index.html is not part of a report" in error) == (2, True)

    for pruned in ("cells", "references", "exams"):
        shutil.rmtree(Path("runs/green", pruned))
    assert cli("report", "runs/green")[0] == cli("report", "runs/green", "--out", "site")[0] == 2
    assert (files(REPORT), files(Path("site"))) == (green, own)


def test_a_sweep_spares_the_users_page_but_not_the_green_beside_it(sweep, green):
    (REPORT / "index.html").write_text("someone's own")
    assert sweep("name=green") == 2
    report = files(REPORT)
    assert (report["index.html"], json.loads(report["status.json"])["status"]) == ("someone's own", "error")


def test_a_mistyped_preset_is_no_reason_to_withdraw_the_default_report(sweep, green):
    report = REPORT.rename("reports/default")
    assert sweep("experiment=smok") == 2
    assert files(report) == green


def test_a_sweep_that_is_planning_or_measuring_has_no_verdict(sweep, green, monkeypatch):
    seen = []
    make_plan = sweeping.make_plan

    def look(result):
        seen.append(files(REPORT))
        return result

    monkeypatch.setattr(sweeping, "make_plan", lambda *args: look(make_plan(*args)))
    assert sweep("name=green", cell=lambda: look(HEALTHY)) == 0
    assert len(seen) == 2
    for report in seen:
        assert_no_verdict(report, "has not finished")


def test_an_interrupted_repeat_does_not_report_the_stored_pass(sweep, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert sweep("name=green") == 0
    monkeypatch.setattr(runner.Runner, "run", interrupt)
    assert sweep("name=green") == 130
    assert_no_verdict(files(REPORT), "interrupted")


@pytest.mark.parametrize("name", ["index.html", "summary.md", "junit.xml", "status.json", "cells.csv"])
def test_a_failed_write_leaves_no_file_of_either_report(green, monkeypatch, name):
    rename = Path.replace

    def no_space(source, target):
        if target.name == name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", no_space)
    with pytest.raises(OSError, match="No space"):
        write.write_report(judge_run(RunFolder(STORED)), REPORT)
    assert files(REPORT) == {}


def test_a_name_with_decomposed_accents(cli, sweep):
    name = "cafe\N{COMBINING ACUTE ACCENT}"
    assert sweep(f"name={name}") == 0
    assert cli("report", Path("runs", name))[0] == cli("history")[0] == 0
    assert sweep(f"name={name}", "blok_size=16") == 2
    (report,) = Path("reports").glob("caf*")
    assert_no_verdict(files(report), "blok_size")


def test_a_cause_stays_text():
    unfinished.write_placeholder(REPORT, "<b>\x1b\n# title", "<i>\ud800\n# title", 2, {})
    report = files(REPORT)
    assert "<b>" not in report["index.html"] and "<i>" not in report["index.html"]
    assert "\n# title" not in report["summary.md"]
    assert ElementTree.fromstring(report["junit.xml"]).find(".//error").get("message") == "<b>\\x1b # title"


def test_a_second_night_leaves_the_running_ones_report_alone(cli, green):
    report = REPORT.rename("reports/nightly")
    with RunFolder(Path("runs/nightly")).locked():
        assert cli("nightly", "experiment=nightly-cpu")[0] == 2
    assert files(report) == green
    assert cli("nightly", *ONE_CELL, "--no-such-flag")[0] == 2
    assert_no_verdict(files(report), "unrecognized")
