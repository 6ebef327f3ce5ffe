"""Overrides and a user's config folder, as people type and save them."""

import subprocess
import sys

import pytest

from harness.config.grid import expand, literal
from harness.config.named_inputs import check_named_inputs
from harness.config.override_line import parse_override
from harness.util.errors import UsageError
from tests.conftest import ONE_CELL, write_jsonl

PRESET = """\
# @package _global_
defaults:
  - override /platform: cpu
name: mine
limit: 12
engine:
  env: {My_Flag: on, MODE: 010}
hydra:
  sweeper:
    params:
      backend: paged
      block_size: 16,32
      padding: none
"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
ODD = "wörk space, a=b $x ${y} (1) it's"


def with_files(folder, files, *overrides):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return expand(overrides, folder)


def cells(grid):
    return [entry.cell for entry in grid.entries]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("experiment/mine.yaml", "\ufeff" + PRESET.replace("\n", "\r\n\r\n")),
        ("Experiment/MINE.YML", PRESET.partition("\n")[2].encode("utf-16")),
        ("experiment/mine.yaml", "# Mine.\n" + PRESET.upper().replace("MY_FLAG: ON", "My_Flag: on")),
        ("experiment/mine.yaml", PRESET.replace("16,32", "[16, 32]").replace("engine:\n  env", "engine.env")),
    ],
    ids=["windows", "file name, no header", "upper case", "list and dotted key"],
)
def test_a_preset_however_it_was_saved(tmp_path, name, content):
    grid = with_files(tmp_path / ODD, {name: content}, "Experiment=Mine")
    assert (grid.config.name.lower(), grid.config.limit) == ("mine", 12)
    assert [(cell.backend, cell.block_size, cell.padding, cell.env) for cell in cells(grid)] == [
        ("paged", size, "none", {"My_Flag": "on", "MODE": "010"}) for size in (16, 32)
    ]


def test_a_users_files_replace_shipped_files_and_axes(tmp_path):
    files = {"experiment/smoke.yaml": "block_size: 64\nname: own", "accuracy/few.yaml": "Shots: 2"}
    grid = with_files(tmp_path, files, "platform=cpu", "experiment=smoke", "accuracy=few")
    assert (grid.config.name, grid.config.accuracy.shots) == ("own", 2)
    assert [cell.block_size for cell in cells(grid)] == [64] * 4
    assert expand(["experiment=smoke"]).config.name == "smoke"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\n\nlimt: 3", "mine.yaml, line 3: unknown key 'limt'. Did you mean limit"),
        ("accuracy:\n  shot: 3", "line 2: unknown key 'accuracy.shot'"),
        ("name: a\nlimit: many", "line 2: limit: Value 'many'"),
        ("name: a\npadding: aling", "line 2: unknown padding 'aling'"),
        (PRESET.replace("16,32", "16,0"), "line 12: block_size=0"),
        (PRESET.replace("params", "param"), "line 10: .*Did you mean hydra.sweeper.params"),
        ("name: a\nengine:\n\targs: b", r"line 3: found character '\\t'"),
        ("name: [a\nlimit: 3", "line 2: .* from line 1"),
        ("limit: 1\nLimit: 2", "line 2: limit is set twice"),
        ("name: a\nplatform: gpu", "line 2: .*override /platform"),
        (b"limit: 1\nname: caf\xe9", "line 2: not UTF-8"),
        ("name: a\nlimit:\u00a03\nmargin: 2", "no-break space"),
        ("- a", "line 1: expected lines"),
        ("", "mine.yaml: the file sets nothing"),
        ("# @package _global_\nengine:\n", "mine.yaml: the file sets nothing"),
        ("defaults: [mine]", "includes itself"),
        (BOMB, "mine.yaml: more than the limit of 2,000 values"),
        ("a: &a [*a]", "alias inside its own anchor"),
        ("name: " + "[" * 50_000, "limit of 20 levels"),
        ("#" * 300_000, "limit of 256 KiB"),
        ("engine.env:\n" + "".join(f"  A{n}: {f'${{.A{n + 1}}}' * 9}\n" for n in range(12)), "could multiply"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 and "\n" not in value else "",
)
def test_a_bad_preset_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        with_files(tmp_path, {"experiment/mine.yaml": content}, "experiment=mine")


def test_an_allocators_file_in_another_case_and_with_a_typo(tmp_path):
    files = {"Allocators/Pool.YML": "ENV: {a: 1}\nProof:\n  LOG: [x]", "allocators2/bad.yaml": "proof:\n  logs: [x]"}
    (cell,) = cells(with_files(tmp_path, files, "platform=cpu", *ONE_CELL, "allocator=pool"))
    assert (cell.extensions[0].env, cell.extensions[0].proof_log) == ({"a": "1"}, ("x",))
    with pytest.raises(UsageError, match=r"bad.yaml, line 2: unknown key 'proof.logs'. Did you mean proof.log\?"):
        cells(expand([f"allocator={tmp_path}/allocators2/bad.yaml"]))


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("Block_Size=16", "block_size", 16),
        ("BASELINE.Engine.Env.http_Proxy=true", "baseline.engine.env.http_Proxy", "true"),
        ("name=1.10", "name", "1.10"),
        ("runs_dir=/new/wörk space,a=b $x (1)", "runs_dir", "/new/wörk space,a=b $x (1)"),
        ("against=~/runs/main", "against", "~/runs/main"),
        (r"runs_dir=a\,b", "runs_dir", "a,b"),
        ("against=null", "against", None),
    ],
)
def test_an_override_as_typed(line, key, value):
    override = parse_override(line)
    assert (override.key_or_group, override.value()) == (key, value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("block_size=shuffle(range(1,100000000000))", "limit of 2000"),
        ("devices=" + "[" * 3000, "levels of brackets"),
        ("backend=glob(*)", "can be swept"),
        ("backend=[sdpa,paged]", "backend"),
        ("engine.env=a,b", "expected a mapping"),
        ("model=\u201corg/model\u201d", "left double quotation mark"),
        ("engine.args='--seed 1' \u2013enforce-eager", "en dash"),
        ("\u2014dry-run", "em dash"),
        ("engine.env.vllm_logging_level=DEBUG", "VLLM_LOGGING_LEVEL"),
        ("runs_dir=" + "x" * 5000, "too long"),
    ],
    ids=lambda value: value[:20],
)
def test_an_absurd_override(line, message):
    with pytest.raises(UsageError, match=message):
        cells(expand([line]))


def test_a_large_grid_is_refused_for_a_typo_or_its_size():
    with pytest.raises(UsageError, match="Did you mean paged"):
        expand(["platform=cpu", "backend=sdpa,pagd", "block_size=range(16,1616,16)"])
    with pytest.raises(UsageError, match="the grid has 4000 cells"):
        expand(["platform=cpu", "tp=range(1,501)"])


def test_odd_paths_reach_the_cell_and_its_own_command(tmp_path):
    model = tmp_path / ODD
    write_jsonl(model / "config.json", [{}])
    grid = expand(["platform=cpu", *ONE_CELL, f"model={model}", f"baseline.model={model}", literal("runs_dir", model)])
    (family,) = grid.groups
    assert {family.baseline.cell.model, family.entries[0].cell.model, grid.config.runs_dir} == {str(model)}
    assert cells(expand(family.entries[0].overrides)) == cells(grid)


def test_a_config_json_that_the_engine_cannot_read(tmp_path):
    (tmp_path / "config.json").write_text("{}", encoding="utf-8-sig")
    with pytest.raises(UsageError, match=r"config.json, line 1: .*BOM"):
        cells(expand([f"model={tmp_path}"]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gsm8k_dir=data", r"train.jsonl, line 1: needs the text fields"),
        ("dataset=gsm8kk", "unknown dataset"),
        ("dataset=bomb.yaml", "more than the limit"),
        ("against=data", "not a stored run"),
        ("anchor=runs/stored", "no healthy cell with the axes"),
        ("reports_dir=bomb.yaml", "is a file"),
    ],
)
def test_what_a_config_names_is_checked_up_front(tmp_path, stored_run, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data" / "train.jsonl", [{}])
    (tmp_path / "bomb.yaml").write_text(BOMB)
    grid = expand(["platform=cpu", *ONE_CELL, "model=some/model", line])
    with pytest.raises(UsageError, match=message):
        check_named_inputs(grid)


def test_a_run_with_a_twin_and_a_task_in_another_case_pass_that_check(stored_run):
    lines = ["platform=cpu", *ONE_CELL, f"against={stored_run}"]
    check_named_inputs(expand([*lines, "dataset=builtin-word-problems,GSM8K_CoT"]))
    with pytest.raises(UsageError, match="no healthy cell"):
        check_named_inputs(expand([*lines, "dataset=GSM8K_CoT"]))


def test_a_refusal_imports_nothing_slow(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "harness", "sweep", f"gsm8k_dir={tmp_path}"]
    done = subprocess.run([*command, f"reports_dir={tmp_path}"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "train.jsonl" in done.stderr, "hydra" in imported) == (2, True, True)
    assert not imported & {"datasets", "lm_eval", "matplotlib", "pandas", "ray", "scipy", "torch", "transformers"}
