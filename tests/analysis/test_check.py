"""`check` on servers that lack vLLM's features. tests/sweep/test_sweep_engine.py has it on a real one."""

import json

import pytest

from harness.engine.server import free_port
from harness.evals import problems
from tests.mock_server import event, mock_server

ANSWERS = {row["question"]: row["answer"] for row in problems.generate()["test"]}


def knowing(body, headers):
    if headers["Authorization"] != "Bearer sk-secret":
        return 401, "no key"
    if set(body) - {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options", "stop"}:
        return 400, "unknown field"
    question = body["prompt"].rpartition("Question: ")[2].removesuffix("\nAnswer:")
    return [event(ANSWERS.get(question, "four"), "stop")]


def failing_later(body, headers):
    return (500, "sk-secret") if "Question" in body["prompt"] else knowing(body, headers)


@pytest.fixture
def check(cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    def run(url):
        with mock_server(knowing) as reference:
            options = ["--dataset", "builtin-word-problems", "--shared-shots", "--limit", 100, "--json"]
            code, output, error = cli("check", url, "--against", f"{reference}/v1/", *options)
        assert "sk-secret" not in output + error
        return code, json.loads(output)

    return run


@pytest.mark.parametrize(
    ("respond", "code", "status"),
    [(knowing, 0, "pass"), (lambda *_: [event("#### 0", "stop")], 1, "regression"), (failing_later, 3, "error")],
)
def test_a_plain_server_is_judged_on_accuracy_and_the_rest_is_named(check, respond, code, status):
    with mock_server(respond) as url:
        found, reply = check(url)
    assert (found, reply["status"]) == (code, status)
    assert any("divergence" in line for line in reply["not_used"])


def test_an_absent_server_is_an_error(check):
    code, reply = check(f"http://127.0.0.1:{free_port()}")
    assert (code, reply["status"]) == (3, "error")


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://user:password@127.0.0.1", "http://127.0.0.1:port"])
def test_a_bad_url_is_refused(cli, url):
    assert cli("check", url, "--against", "runs/none")[0] == 2
