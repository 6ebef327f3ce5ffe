"""A stored run that contradicts itself is refused with its cause, and its own sweep mends it."""

import json
from pathlib import Path

import pytest

from tests.replayed_sweep import ReplayedSweep

CELL = "cells/paged-b32-none-integrated-9eb4aff5"
NAN = float("nan")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def repeat_first(items):
    items[1] = items[0]


@pytest.mark.parametrize(
    ("file", "spoil", "cause"),
    [
        ("run.json", lambda run: run["entries"].clear(), "no entries"),
        ("run.json", lambda run: run["entries"].pop(0), "the baseline of"),
        ("run.json", lambda run: run["entries"].append(run["entries"][1]), "more than once"),
        ("run.json", lambda run: run["entries"][1].update(baseline_id=run["entries"][2]["id"]), "the baseline of"),
        ("run.json", lambda run: run["entries"][1].update(id="../../other"), "not the name of a folder"),
        ("run.json", lambda run: run["entries"][0].update(floor_id="/floor"), "not the name of a folder"),
        ("run.json", lambda run: run["entries"][1].update(exam_id="other"), "another question set"),
        ("run.json", lambda run: run["rules"].update(comparisons=0), "rules.comparisons"),
        ("run.json", lambda run: run["rules"].update(false_alarm_rate=0), "rules.false_alarm_rate"),
        ("run.json", lambda run: run["rules"].update(margin_points=NAN), "rules.margin_points"),
        ("run.json", lambda run: run.pop("format"), "writes it again"),
        ("exams/*", lambda exam: exam["questions"].clear(), "no questions"),
        ("exams/*", lambda exam: repeat_first(exam["questions"]), "more than once"),
        (f"{CELL}/samples.jsonl", repeat_first, "more than once"),
        (f"{CELL}/probes.jsonl", repeat_first, "more than once"),
        (f"{CELL}/timings.jsonl", repeat_first, "more than once"),
        (f"{CELL}/timings.jsonl", lambda batches: batches[0].update(window_s=0), "cannot be 0"),
        (f"{CELL}/timings.jsonl", lambda batches: batches[0]["requests"].clear(), "no requests"),
        (f"{CELL}/timings.jsonl", lambda batches: batches[0]["requests"][0].update(ttft_ms=NAN), "cannot be nan"),
        (f"{CELL}/timings.jsonl", lambda batches: batches[0]["requests"][0].update(itl_ms=[1, NAN]), "impossible gap"),
        (f"{CELL}/timings.jsonl", lambda batches: batches[0]["requests"][0].update(itl_ms=[2, -1]), "impossible gap"),
    ],
)
def test_damage_is_named(cli, stored_run, file, spoil, cause):
    (path,) = stored_run.glob(file)
    if path.suffix == ".jsonl":
        records = [json.loads(line) for line in path.read_text().splitlines()]
        spoil(records)
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        record = json.loads(path.read_text())
        spoil(record)
        path.write_text(json.dumps(record))
    code, _, error = cli("report", stored_run)
    assert code == 2 and cause in error


def test_the_same_sweep_carries_on_after_a_cut_index_but_not_over_a_newer_one(cli, monkeypatch):
    sweep = ReplayedSweep(cli, monkeypatch)
    assert sweep() == 0
    index = Path("runs/default/run.json")
    cut = index.read_bytes()[:300]
    index.write_bytes(cut)
    assert "The sweep command that made it" in cli("report", "runs/default")[2]
    assert (sweep(), sweep.launches) == (0, 0)
    assert index.with_name("run.json.damaged").read_bytes() == cut
    index.write_text('{"format": 99}')
    assert (sweep(), index.read_text()) == (2, '{"format": 99}')
