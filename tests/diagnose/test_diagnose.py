import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.cases import replay
from harness.core.evidence import Completion, Step
from harness.core.faults import FAULTS
from harness.diagnose.bundle import replay_steps
from harness.diagnose.commands import blend, differences, parse_command
from harness.diagnose.search.locate import NEEDS, SIGNS
from harness.diagnose.search.rank import SIGNATURES, rank
from harness.util.errors import UsageError
from harness.verdict.distance import distances


def test_every_kind_has_a_signature_made_of_known_observations():
    assert SIGNATURES.keys() == FAULTS.keys()
    assert all(required | optional <= NEEDS.keys() | SIGNS.keys() for required, optional in SIGNATURES.values())


def test_the_kind_that_explains_every_need_comes_first():
    first, *others = rank({"window", "beyond window", "company", "same batch"})
    assert (first.kind, first.unexplained) == ("early-free", ())
    assert others and all(other.unexplained for other in others)


def test_none_may_fit():
    assert rank({"decode", "several heads"}) == ()


def test_a_bug_reports_command_line_becomes_separate_settings(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    suspect = parse_command(
        "A='x y' HF_TOKEN=hf_secret vllm serve org/model --port 80 --host=0.0.0.0 \\\n"
        "  --block-size 32 --api-key sk --seed -1 --no-enable-prefix-caching"
    )
    base = parse_command("vllm serve org/model --block-size 16")
    assert suspect.shell() == "A='x y' vllm serve org/model --block-size 32 --seed -1 --no-enable-prefix-caching"
    assert differences(suspect, base) == ["A", "--block-size", "--seed", "--no-enable-prefix-caching"]
    assert blend(suspect, base, ["A"]).shell() == "A='x y' vllm serve org/model --block-size 16"


@pytest.mark.parametrize(
    ("line", "variable", "value"),
    [
        ("vllm serve m --hf-token hush", "HF_TOKEN", "hush"),
        ("vllm serve m --hf_token=hush", "HF_TOKEN", "hush"),
        ("vllm serve m --hf-token", "HF_TOKEN", "mine"),
        ("STORE_PASSWORD=hush vllm serve m --api-key hush hush2", "STORE_PASSWORD", "hush"),
        ("STORE_URL=redis://:hush@127.0.0.1 vllm serve m", "STORE_URL", "redis://:hush@127.0.0.1"),
    ],
)
def test_a_secret_leaves_the_command_and_still_reaches_the_engine(monkeypatch, line, variable, value):
    monkeypatch.setenv(variable, "mine")
    assert (parse_command(line).shell(), os.environ[variable]) == ("vllm serve m", value)


@pytest.mark.parametrize(
    "words",
    [
        """m --kv-transfer-config '{"extra": {"secret_key": "hush"}}'""",
        """m --kv-transfer-config '{"url": "redis://me:hush@127.0.0.1"}'""",
        "m --kv-transfer-config.extra.password hush",
        "https://me:hush@127.0.0.1/m",
    ],
)
def test_a_secret_that_only_the_command_can_hold_is_refused(words):
    with pytest.raises(UsageError, match="the bundle would show") as refusal:
        parse_command(f"vllm serve {words}")
    assert "hush" not in str(refusal.value)


def test_a_token_of_the_model_is_no_secret():
    assert (
        parse_command("""vllm serve m --hf-overrides '{"pad_token": "x"}' --max-num-batched-tokens 8""").args[3] == "8"
    )


LABELS = [" a", " b", " c", " d", "", "\ufffd", "\ufffd"]  # By token id. Pieces of a character share a label.
STEPS = st.tuples(
    st.integers(0, len(LABELS) - 1), st.dictionaries(st.sampled_from(LABELS), st.floats(-20, 0), max_size=5)
)


@st.composite
def two_answers(draw):
    """They agree for a while, as a reference's and a faulty engine's do."""
    expected = draw(st.lists(STEPS, min_size=1, max_size=4))
    actual = [draw(st.just(step) | st.tuples(st.just(step[0]), STEPS.map(lambda s: s[1])) | STEPS) for step in expected]
    return [
        Completion(
            steps=tuple(Step(LABELS[token], top) for token, top in steps),
            token_ids=tuple(token for token, _ in steps) if draw(st.booleans()) else (),
        )
        for steps in (expected, actual)
    ]


@settings(max_examples=300)
@given(two_answers(), st.floats(0.001, 3))
def test_a_replay_measures_as_the_verdict_does(pair, bound_nats):
    nats, (expected, actual) = distances(*pair), map(replay_steps, pair)
    assert list(map(replay.step_nats, expected, actual))[: len(nats)] == nats
    first = next((number for number, value in enumerate(nats, 1) if value > bound_nats), None)
    wrong = replay.first_wrong(expected, actual, bound_nats)
    assert (wrong and int(wrong.split()[2])) == first


@pytest.mark.parametrize("nan", [None, float("nan")])
def test_a_replay_takes_nan_for_the_bug(nan):
    assert "NaN" in replay.first_wrong([("a", {"a": -1.0}, 1)], [("a", {"a": nan}, 1)], 3)


@pytest.mark.parametrize("line", ["", "ls", "vllm serve", "vllm serve 'm"])
def test_anything_else_is_refused(line):
    with pytest.raises(UsageError, match="the form is"):
        parse_command(line)


def test_reproduce_lists_its_cases_and_refuses_others(cli):
    code, output, _ = cli("reproduce")
    assert (code, all(name in output for name in FAULTS)) == (0, True)
    code, _, error = cli("reproduce", "kernel-blocksize")
    assert (code, "Did you mean kernel-block-size?" in error) == (2, True)
