"""The command line, which is derived from the API's signatures."""

import pytest

from harness.cli import commands, flags, main
from harness.util.errors import UsageError

HOSTILE = "a\x1b]0;title\x07\x1b[2Jb"


def test_only_typed_flags_are_passed_on():
    args = vars(main.parse(["check", "a", "--against", "b", "--no-early-stop", "--num-fewshot", "2", "--margin", "1"]))
    del args["run"], args["command"]
    assert args == {"url": "a", "against": "b", "early_stop": False, "shots": 2, "margin": 1.0, "json": False}


def test_overrides_stand_on_both_sides_of_a_flag():
    assert main.parse(["sweep", "a=1", "--dry-run", "b=2"]).overrides == ["a=1", "b=2"]


@pytest.mark.parametrize("command", flags.SUBCOMMANDS.choices)
def test_every_flag_has_help(cli, command):
    code, output, _ = cli(command, "--help")
    lines = [*output.splitlines(), ""]
    bare = [
        line
        for line, following in zip(lines, lines[1:])  # noqa: B905, RUF007
        if line.startswith("  -") and "  " not in line.strip() and not following.startswith(" " * 8)
    ]
    assert (code, bare) == (0, [])


@pytest.mark.parametrize("error", [UsageError(HOSTILE), OSError(HOSTILE), RuntimeError(HOSTILE)], ids=repr)
def test_no_error_brings_an_escape_sequence_to_the_terminal(cli, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(commands, "call", fail)
    code, _, printed = cli("sweep")
    assert code in (2, 3) and r"a\x1b]0;title\x07" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    "words",
    [
        ["sweep", "--dry-run", "platform=cpu", f"engine.env.A={HOSTILE}"],
        ["sweep", "--dry-run", "platform=cpu", f"engine.args=['--dtype','{HOSTILE}']"],
        ["compare", "a", "b", f"--{HOSTILE}"],
    ],
)
def test_nor_does_a_dry_run_a_note_or_an_unknown_flag(cli, words):
    _, output, error = cli(*words)
    assert r"\x1b" in output + error and "\x1b" not in output + error
