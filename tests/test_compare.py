import json
import random

import pytest

from tests.conftest import write_jsonl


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
    def run(new, *flags):
        path = tmp_path / "new.jsonl"
        path.write_bytes(new.encode()) if isinstance(new, str) else write_jsonl(path, new)
        return cli("compare", write_jsonl(tmp_path / "base.jsonl", rows(300)), path, *flags)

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
