import pytest

from harness.diagnose.locate import NEEDS, SIGNS
from harness.diagnose.rank import SIGNATURES, rank
from harness.errors import UsageError
from harness.faults import FAULTS
from harness.triage.commands import blend, differences, parse_command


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


@pytest.mark.parametrize("line", ["", "ls", "vllm serve", "vllm serve m | tee log", "vllm serve 'm"])
def test_anything_else_is_refused(line):
    with pytest.raises(UsageError, match="the form is"):
        parse_command(line)


def test_reproduce_lists_its_cases_and_refuses_others(cli):
    code, output, _ = cli("reproduce")
    assert (code, all(name in output for name in FAULTS)) == (0, True)
    code, _, error = cli("reproduce", "kernel-blocksize")
    assert (code, "Did you mean kernel-block-size?" in error) == (2, True)
