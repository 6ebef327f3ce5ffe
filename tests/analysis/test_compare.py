import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import write_jsonl

CASES = Path(__file__).parents[1] / "fixtures" / "lm-eval"


def rows(right, n=400):
    return [
        {
            "doc_id": doc_id,
            "arguments": {"gen_args_0": {"arg_0": f"prompt {doc_id}", "arg_1": {}}},
            "resps": [["text"]],
            "filter": name,
            "metrics": ["exact_match"],
            "exact_match": float(doc_id < right),
        }
        for name in ("strict-match", "flexible-extract")
        for doc_id in range(n)
    ]


@pytest.fixture
def compare(cli, tmp_path):
    def run(new, *flags, base=None):
        path = tmp_path / "new.jsonl"
        path.write_bytes(new.encode()) if isinstance(new, str) else write_jsonl(path, new)
        return cli("compare", write_jsonl(tmp_path / "base.jsonl", base or rows(300)), path, *flags)

    return run


@pytest.mark.parametrize(
    ("right", "flags", "code", "status"),
    [(300, [], 0, "pass"), (280, [], 1, "regression"), (296, ["--margin", "1"], 3, "inconclusive")],
)
def test_status_and_exit_code(compare, right, flags, code, status):
    found, output, _ = compare(rows(right), "--json", *flags)
    assert (found, json.loads(output)["status"]) == (code, status)


def test_order_and_the_way_of_saving_do_not_matter(compare):
    shuffled = random.Random(0).sample(rows(290), 800)
    assert compare("\ufeff" + "".join(json.dumps(row) + "\r\n\r\n" for row in shuffled)) == compare(rows(290))


def test_a_null_response_is_not_a_wrong_answer(compare):
    code, output, _ = compare(
        [row | {"resps": [[None]], "exact_match": 0} if row["doc_id"] < 50 else row for row in rows(300)]
    )
    assert (code, "0 lost" in output) == (3, True)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (rows(300, 398), "only BASE has doc_id 398, 399"),
        (rows(300) + rows(300)[:1], "line 801: a duplicate of line 1"),
        (rows(300)[:-1], "flexible-extract of doc_id 399"),
        (rows(300)[:400], "the filters differ"),
        ("\n".join(map(json.dumps, rows(300)))[:-9], "line 800: the last line is cut off"),
        ([row | {"arguments": [["other", {}]]} for row in rows(300)], "the prompts differ"),
        ([row | {"exact_match": 0.5} for row in rows(300)], "only scores of 0 and 1"),
        ([{"results": {}}], "not a row"),
        ("", "no samples"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_flaws_are_named_and_not_averaged_over(compare, new, message):
    code, _, error = compare(new)
    assert (code, message in error) == (2, True), error


def changed(**fields):
    return [row | fields for row in rows(300)]


def asking(*requests):
    """Every question with these requests, laid out as lm-eval writes them."""
    arguments = {
        f"gen_args_{i}": {f"arg_{j}": part for j, part in enumerate(parts)} for i, parts in enumerate(requests)
    }
    return changed(arguments=arguments)


def chat(*contents):
    return [{"role": "user", "content": content} for content in contents]


def scores(output):
    """By cell and score: the metric, both scores, and the questions asked and lost."""
    return {
        (cell, s["filter"]): (s["metric"], s["reference_score"], s["score"], s["n"], s["lost"])
        for cell, verdict in json.loads(output)["cells"].items()
        for s in verdict["comparisons"][0]["scores"]
    }


@pytest.mark.parametrize(
    ("base", "new", "message"),
    [
        (changed(target="1"), changed(target="2"), "the targets differ"),
        (changed(target="1"), rows(300), "the targets differ"),
        (asking([chat("a", "b"), {}]), asking([chat("a", "c"), {}]), "the prompts differ"),
        (asking([["a", "b"], {}]), asking([["a", "c"], {}]), "the prompts differ"),
        (asking(["q", " A"], ["q", " B"]), asking(["q", " A"], ["q", " C"]), "the prompts differ"),
        (asking(["q", " A"], ["q", " B"]), asking(["q", " A"]), "the prompts differ"),
        (asking(["q", {}], ["r", {"top_k": 1}]), asking(["q", {}], ["r", {"top_k": 2}]), "the prompts differ"),
        (asking(["q", {"max_gen_toks": 9}]), asking(["q", {"max_tokens": 8}]), "max_gen_toks is 9 in BASE and 8 in"),
        (asking(["q", {}]), asking(["q", {"min_tokens": 1}]), "min_tokens is 'unset' in BASE"),
        (asking(["q", {"until": ["a"]}]), asking(["q", {"until": ["a", "b"]}]), "until is"),
        (asking(["q", {"temperature": 0}]), asking(["q", {"temperature": 0.7}]), "temperature is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_different_exams_are_not_paired(compare, base, new, message):
    code, _, error = compare(new, base=base)
    assert (code, message in error) == (2, True), error


def test_one_exam_in_two_versions_layouts_is_paired(compare):
    settings = {"until": ["b", "a"], "max_gen_toks": 8, "do_sample": False, "temperature": 0.0}
    new = [row | {"target": "1"} for row in asking(["q", settings])]
    old = changed(target=1, arguments=[["q", {"until": ["a", "b"], "max_tokens": 8, "min_tokens": 0}]])
    for row in old:
        del row["filter"], row["metrics"]
    code, output, _ = compare(json.dumps(old, indent=2), base=new)
    assert (code, "paired in order: strict-match, flexible-extract" in output) == (0, True)
    assert compare(json.dumps(old), base=new) == (code, output, "")
    assert "the array is cut off" in compare(json.dumps(old, indent=2)[:-6], base=new)[2]
    assert "is line 801 a duplicate of line 1" in compare(old + old[:1], base=new)[2]


@pytest.mark.parametrize(
    ("form", "dates"),
    [
        ("Today's Date: {}.", ("January 24, 2026", "March 2, 2026")),
        ("Current date: {}", ("2026-01-24", "2026-03-02")),
    ],
)
def test_only_a_templates_date_may_differ(compare, form, dates):
    base, new = (asking([form.format(date), {}]) for date in dates)
    assert compare(new, base=base)[0] == 0
    in_question = [row | {"doc": {"question": form.format(dates[1])}} for row in new]
    assert "the prompts differ" in compare(in_question, base=base)[2]


@pytest.mark.parametrize("name", ["strict-match", "flexible-extract"])
@pytest.mark.parametrize("null", [{"resps": [[None]]}, {"resps": [["a"], [None]]}, {"filtered_resps": [None]}])
def test_a_null_in_one_place_is_a_failed_request(compare, name, null):
    code, output, _ = compare([row | null if (row["doc_id"], row["filter"]) == (7, name) else row for row in rows(300)])
    assert (code, "doc_id 7 has no response" in output) == (3, True)


def test_one_metric_keeps_the_filters_names(compare):
    _, output, _ = compare(rows(300), "--json")
    assert scores(output)["new.jsonl", "strict-match"] == ("exact_match", 0.75, 0.75, 400, 0)


@pytest.mark.parametrize("spoiled", [None, 0.5, float("nan"), "1"])
def test_a_metric_that_one_side_lacks_is_no_agreement(compare, spoiled):
    both = changed(metrics=["exact_match", "math_verify"], math_verify=1)
    for base, new in [(both, rows(300)), (rows(300), both), (both, [both[0] | {"math_verify": spoiled}, *both[1:]])]:
        code, output, _ = compare(new, base=base)
        assert (code, "cannot be compared: math_verify" in output) == (3, True)
    assert compare(rows(200), base=both)[0] == 1


@pytest.mark.parametrize(
    ("case", "margin", "code", "expected", "said"),
    [
        ("array-0.4.2", 4, 1, {("new.jsonl", "none"): ("exact_match", 1, 0, 8, 8)}, ""),
        (
            "no-filter-0.4.5",
            4,
            1,
            {
                ("new.jsonl", "filter-1"): ("exact_match", 1, 0, 8, 8),
                ("new.jsonl", "filter-2"): ("exact_match", 1, 1, 8, 0),
            },
            "",
        ),
        ("folder", 4, 1, {("triviaqa", "remove_whitespace"): ("exact_match", 1, 0, 8, 8)}, ""),
        ("group", 4, 1, {("mmlu_pro", "custom-extract"): ("exact_match", 1, 0, 12, 12)}, ""),
        (
            "two-metrics",
            20,
            1,
            {
                ("new.jsonl", "exact_match,none"): ("exact_match", 0.8, 0.8, 20, 0),
                ("new.jsonl", "math_verify,none"): ("math_verify", 0.8, 0.2, 20, 12),
            },
            "",
        ),
        ("perplexity-first", 4, 1, {("new.jsonl", "none"): ("acc", 1, 0, 8, 8)}, '"not_judged": ["perplexity'),
        ("dated-template", 45, 0, {("new.jsonl", "remove_whitespace"): ("exact_match", 1, 1, 6, 0)}, "in the date"),
        ("perplexity-only", 4, 2, None, "only scores of 0 and 1"),
        ("dated-and-changed", 4, 2, None, "the prompts differ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lm_evals_layouts(cli, case, margin, code, expected, said):
    exit_code, output, error = cli("compare", *sorted((CASES / case).iterdir()), "--json", "--margin", margin)
    assert (exit_code, said in output + error) == (code, True), error
    assert (scores(output) if output else None) == expected


@pytest.fixture
def group(tmp_path):
    """The folders of one model's two runs."""
    shutil.copytree(CASES / "group", tmp_path / "group")
    return [tmp_path / "group" / side / "org__model" for side in ("base", "new")]


def test_a_folder_with_two_runs_needs_the_results_file(cli, group):
    base, new = group
    expected = cli("compare", base, new)
    results = [next(folder.glob("results_*")) for folder in group]
    shutil.copytree(new, base, dirs_exist_ok=True)
    assert "was run twice" in cli("compare", base, new)[2]
    assert cli("compare", results[0], base / results[1].name) == expected
    assert expected[0] == 1


def test_a_missing_task_is_no_agreement(cli, group):
    for folder in group:
        next(folder.glob("samples_mmlu_pro_law_*")).unlink()
    assert "no sample file for mmlu_pro_law" in cli("compare", *group)[2]
    for folder in group:
        next(folder.glob("results_*")).unlink()
    next(group[1].glob("samples_mmlu_pro_math_*")).unlink()
    assert "only BASE has mmlu_pro_math" in cli("compare", *group)[2]


def test_a_task_that_collapses_is_not_drowned_by_its_group(cli, tmp_path):
    """In the layout of 0.4.2, whose file names start with the model's arguments."""
    results = {"results": {}, "group_subtasks": {"all": ["inner", "a_b"], "inner": ["b"]}}
    for side, right in {"base": (100, 300), "new": (130, 270)}.items():
        write_jsonl(tmp_path / side / "results.json", [results])
        for task, count in zip(("a_b", "b"), right, strict=True):
            (tmp_path / side / f"pretrained__m_{task}.jsonl").write_text(json.dumps(rows(count), indent=2))
    code, output, _ = cli("compare", tmp_path / "base", tmp_path / "new", "--json")
    statuses = {name: verdict["status"] for name, verdict in json.loads(output)["cells"].items()}
    assert (code, statuses) == (1, {"all": "pass", "b": "regression"})


@pytest.mark.long
def test_a_file_near_the_limit_needs_under_2_gib(tmp_path):
    path = tmp_path / "large.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for row in rows(3000, 4600):
            print(json.dumps(row | {"resps": [["\U0001f600" + "x" * 52_300]]}, ensure_ascii=False), file=file)
    assert path.stat().st_size > 460 * 2**20
    command = [
        "sh",
        "-c",
        'ulimit -v 2097152 && exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "harness",
        "compare",
        path,
        path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    path.unlink()
    assert (done.returncode, "on 4600 questions" in done.stdout) == (0, True), done.stderr
