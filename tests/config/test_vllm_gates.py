"""`sweep --from`: the config files of vLLM's own accuracy tests."""

import json
from dataclasses import replace

import pytest

import kvharness
from harness.analysis.judging import judge_run
from harness.api.overrides import override_lines
from harness.config.grid import expand
from harness.config.vllm_gates import gate_of, listed_files, sweep_keys
from harness.store.records import Gate
from harness.store.run import RunFolder

GSM8K_FILE = """\
model_name: org/model
accuracy_threshold: 0.6
num_questions: 200
num_fewshot: 8
gen_prefix: " <think>\\n"
server_args: >-
  --enforce-eager --max-model-len 8192 -tp 2 --kv-cache-dtype=fp8
  --speculative-config '{"method":"mtp","num_speculative_tokens":1}'
env: {MY_SWITCH: 1}
min_acceptance_length: 1.2
"""
LM_EVAL_FILE = """\
model_name: org/model
tasks:
- name: gsm8k
  metrics:
  - {name: "exact_match,strict-match", value: 0.5}
  - {name: "exact_match,flexible-extract", value: 0.75}
limit: 250
num_fewshot: 5
gen_kwargs: "temperature=0,max_gen_toks=512"
"""


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="small.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


def config_of(path, *overrides):
    return expand(["platform=gpu", *overrides], implied=override_lines(sweep_keys(path))).config


def commands_of(path, *overrides):
    return list(kvharness.sweep("platform=gpu", *overrides, from_file=path, dry_run=True).cells["command"])


def test_a_gsm8k_file_gives_its_protocol_and_its_threshold(write):
    config = config_of(write(GSM8K_FILE))
    accuracy = config.accuracy
    assert (config.dataset, config.limit, config.early_stop) == ("vllm-gsm8k", None, False)
    assert (accuracy.shots, accuracy.first_per_task, accuracy.max_tokens) == (8, 200, 256)
    assert accuracy.gen_prefix == " <think>\n"
    minimums = {"last-number": pytest.approx(0.52)}
    assert gate_of(config) == Gate("small.yaml", "org/model", minimums, (), (), 1.2)


def test_an_lm_eval_file_has_a_relative_tolerance(write):
    config = config_of(write(LM_EVAL_FILE))
    assert (config.dataset, config.accuracy.gen_kwargs["max_gen_toks"]) == ("gsm8k", 512)
    assert gate_of(config).minimums == pytest.approx({"strict-match": 0.46, "flexible-extract": 0.69})
    assert gate_of(config).departures == ()


def test_the_baseline_is_the_files_own_server(write):
    baseline, _floor, cell = commands_of(write(GSM8K_FILE))
    for part in ("--tensor-parallel-size 2", "--kv-cache-dtype fp8", "--max-model-len 8192", "MY_SWITCH=1", '"mtp"'):
        assert part in baseline
        assert part in cell


@pytest.mark.parametrize("text", [GSM8K_FILE, LM_EVAL_FILE + "trust_remote_code: true"], ids=["gsm8k", "lm-eval"])
def test_remote_code_runs_only_if_the_user_says_so(write, text):
    assert not any("--trust-remote-code" in command for command in commands_of(write(text)))
    allowed = commands_of(write(text), "+engine.args=--trust-remote-code")
    assert all("--trust-remote-code" in command for command in allowed)


def test_axes_are_laid_over_the_file(write):
    baseline, _floor, *cells = commands_of(write(GSM8K_FILE), "block_size=16,32", "cuda_graphs=on,off")
    assert [("--block-size 32" in cell, "--enforce-eager" in cell) for cell in cells] == [
        (False, False),
        (False, True),
        (True, False),
        (True, True),
    ]
    assert "--enforce-eager" not in baseline


def test_a_changed_protocol_is_recorded(write):
    config = config_of(write(GSM8K_FILE), "limit=8", "accuracy.shots=2")
    assert gate_of(config).departures == ("limit", "accuracy.shots")


def test_a_variable_that_vllm_has_dropped_is_named_and_left_out(write, capsys):
    assert "VLLM_GONE" not in commands_of(write(GSM8K_FILE.replace("MY_SWITCH", "VLLM_GONE")))[0]
    assert "VLLM_GONE is left out" in capsys.readouterr().err


def test_a_file_as_people_save_it(write):
    saved = "\ufeff" + ("\n" + GSM8K_FILE.replace("num_fewshot", "Num_Fewshot") + "\n").replace("\n", "\r\n")
    assert commands_of(write(saved, "saved.YAML")) == commands_of(write(GSM8K_FILE))


def test_lists_name_files_beside_them(write, tmp_path):
    expected = [tmp_path / "a.yaml", tmp_path / "b.yaml"]
    assert listed_files(write("\ufeff# small\r\na.yaml\r\n\r\nb.yaml", "models.txt")) == expected
    assert listed_files(write("common: [a.yaml]\ncuda: [b.yaml]\ncdna4: [c.yaml]\n")) == expected


def test_each_file_of_a_list_is_a_sweep(write, cli):
    write(GSM8K_FILE, "a.yaml")
    write(LM_EVAL_FILE, "b.yaml")
    code, out, _ = cli("sweep", "--dry-run", "--from", write("a.yaml\nb.yaml\n", "list.txt"), "platform=gpu", "name=n")
    assert code == 0
    assert out.index("== n-a") < out.index("dataset vllm-gsm8k") < out.index("== n-b") < out.index("dataset gsm8k")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "# switched off\n", "the file sets nothing"),
        ("a.yaml", GSM8K_FILE + "tolerence: 0.1\n", "line 11: unknown key"),
        ("a.yaml", GSM8K_FILE.replace("0.6", "60"), "line 2: accuracy_threshold"),
        ("a.yaml", LM_EVAL_FILE + "backend: vllm-vlm\n", "only text is sent"),
        ("a.yaml", LM_EVAL_FILE.replace("exact_match,strict", "acc,strict"), "the metric acc"),
        ("a.txt", "gone.yaml\n", "gone.yaml"),
        ("a.txt", "# none\n", "lists 0 files"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, cli, tmp_path, name, text, cause):
    code, _, err = cli("sweep", "--from", write(text, name), f"runs_dir={tmp_path / 'runs'}")
    assert (code, cause in err) == (2, True), err
    assert not (tmp_path / "runs").exists()


def test_the_threshold_judges_only_what_is_comparable(stored_run):
    def gate_verdict(gate, cell):
        return replace(cell, gate=gate).gate_verdict

    cell = judge_run(RunFolder(stored_run)).cells[0]
    score = cell.totals.answers.lead
    gate = Gate("a.yaml", cell.cell.model, {score.filter: score.value})
    assert gate_verdict(gate, cell).status == "pass"
    assert gate_verdict(replace(gate, minimums={score.filter: score.value + 0.01}), cell).status == "fail"
    for changed in ({"model": "org/other"}, {"departures": ("limit",)}, {"minimums": {"other-filter": 0}}):
        assert gate_verdict(replace(gate, **changed), cell).status == "no verdict"
    longer = replace(cell.question_set, questions=cell.question_set.questions * 2)
    assert gate_verdict(gate, replace(cell, question_set=longer)).status == "no verdict"


@pytest.mark.engine
@pytest.mark.long
def test_a_failed_threshold_is_a_regression_where_the_pair_agrees(write, cli, tiny_model, tmp_path):
    values = {"model_name": str(tiny_model), "accuracy_threshold": 0.9, "num_questions": 4, "num_fewshot": 1}
    path = write(json.dumps(values | {"max_tokens": 12, "server_args": "--max-model-len 2048 --dtype float32"}))
    folders = [f"runs_dir={tmp_path / 'runs'}", f"reports_dir={tmp_path / 'reports'}"]
    code, out, _ = cli("sweep", "--from", path, "platform=cpu", "timing=none", "tracer.enabled=false", *folders)
    assert code == 1, out
    cells = json.loads((tmp_path / "reports" / "small" / "status.json").read_text())["cells"]
    assert [(cell["status"], cell["gate"]["status"]) for cell in cells] == [("regression", "fail")] * 2
    assert "needs 82.0%" in (tmp_path / "reports" / "small" / "index.html").read_text()
