"""Pasted `vllm serve` commands."""

import pytest

from harness.diagnose.pasted.command import read_command
from harness.util.errors import UsageError


@pytest.mark.parametrize(
    "line", ["m --middleware a.A --middleware b.B", "--middleware a.A --middleware b.B --seed 1 m"]
)
def test_every_middleware_is_kept(line):
    command = read_command(f"vllm serve {line}").command
    assert (command.model, command.args[:4]) == ("m", ("--middleware", "a.A", "--middleware", "b.B"))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("vllm serve m --dtype \u201cfloat16\u201d", "left double quotation mark"),
        ("A=\u2018b\u2019 vllm serve m", "left single quotation mark"),
        ("vllm serve m -cc '{\u201cmode\u201d: 0}'", "left double quotation mark"),
        ("vllm serve m \u2013dtype half", "en dash"),
        ("vllm serve m --block\u2011size 16", "non-breaking hyphen"),
    ],
)
def test_a_typographic_character_is_refused_by_name(line, name):
    with pytest.raises(UsageError, match=name):
        read_command(line)


def test_such_characters_may_stand_in_a_value_or_a_comment():
    command = read_command(
        "# \u201cnew\u201d\nvllm serve /Bob\u2019s/a\u2013b --chat-template 'Say \u201chi\u201d'"
    ).command
    assert (command.model, command.args[1]) == ("/Bob\u2019s/a\u2013b", "Say \u201chi\u201d")
