from dataclasses import replace

import pytest

from harness.config.known_failures import ListedFailure, read_known_failures
from harness.core.cell import Cell, Result
from harness.core.known_failure import KnownFailure, Signature
from harness.core.trace import Drafts, Fault, Trace
from harness.tracer.conditions import DRAFT_OVER_PARTS, ONE_TOKEN_PROMPT
from harness.util.errors import UsageError

ENTRY = "- cell: {backend: Paged, block_size: [16, 48]}\n  reason: It  leaks.\n  link: https://example.org/1\n"


def read(folder, text):
    (folder / "known.yaml").write_text(text, encoding="utf-8")
    return read_known_failures(str(folder / "known.yaml"))


def test_a_list_however_it_was_saved(tmp_path):
    values = {"backend": ["paged"], "block_size": ["16", "48"]}
    expected = [ListedFailure(values, KnownFailure("It leaks.", "https://example.org/1"))]
    windows = "\ufeff" + ENTRY.replace("cell", "Cell").replace("backend", "BACKEND").replace("\n", "\r\n\r\n")
    assert read(tmp_path, ENTRY) == read(tmp_path, windows) == expected
    commas = "- cell:\n    backend: paged\n    block_size: 16, 48\n" + ENTRY.partition("\n")[2]
    assert read(tmp_path, commas) == expected
    assert read(tmp_path, "# None yet.") == read(tmp_path, "{}") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + ENTRY.replace("reason", "reasn"), "line 5: unknown key 'reasn'. Did you mean reason"),
        (ENTRY.replace("backend", "bakend"), "line 1: cell: unknown key 'bakend'. Did you mean backend"),
        (ENTRY.replace("https", "javascript"), "line 3: link: .*https"),
        (ENTRY.replace("It  leaks.", ""), "reason: Field required"),
        (ENTRY.replace("Paged", "{a: b}"), "line 1: cell: backend takes a value or a list"),
        ("- cell: {}\n  reason: a\n  link: https://example.org", "cell: .*at least 1"),
        ("cell: a", "line 1: .*list"),
        (ENTRY * 1001, "at most 1000"),
        (ENTRY.replace("backend: Paged", "padding: algin"), "line 1: .*Did you mean align"),
        (ENTRY.replace("Paged", "FLASHINFR"), "Did you mean FLASHINFER"),
        (ENTRY.replace("48", "large"), "block_size=large"),
        (ENTRY + "  signature: {phase: prefil}", "line 4: .*phase"),
        (ENTRY + "  signature: {}", "at least one key"),
    ],
    ids=range(13),
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


SPEC = '{"layers": [{"key_heads": 1}, {"key_heads": 1}, {"window": null}, {"conv_size": 4}]}'
# These two are what vLLM 0.30 gives on a CPU.
STALE_STATE = Fault((0, 1), (0, 1), "decode", (1, 36), conditions=("recycled blocks", ONE_TOKEN_PROMPT))
UNLOCATED = replace(STALE_STATE, layers=())
MASKED_TILE = Fault((), (), "prefill", (65, 289), conditions=("recycled blocks", "context beyond the window"), nan=True)


def wrong(fault, **changes):
    return Result("measured", trace=Trace(SPEC, 0, 1.0, wrong_steps=4, fault=fault, **changes))


@pytest.mark.parametrize(
    ("result", "explained_by"),
    [
        (wrong(STALE_STATE), [0, 9]),
        (wrong(UNLOCATED), [0, 9]),
        (Result("measured", trace=Trace('{"layers": [{}]}', 0, 1.0, wrong_steps=4, fault=UNLOCATED)), []),
        (wrong(MASKED_TILE), [1]),
        (Result("error", "it died", log_tail="CUDA error: an illegal memory access", crashes=1), [2]),
        (wrong(replace(STALE_STATE, layers=(0, 2))), []),
        (wrong(replace(STALE_STATE, layers=(3,))), [9]),
        (wrong(replace(STALE_STATE, conditions=("recycled blocks",))), []),  # Longer prompts are wrong too.
        (wrong(STALE_STATE, false_hits=("a hit",)), []),
        (wrong(replace(MASKED_TILE, conditions=())), []),
        (wrong(replace(MASKED_TILE, nan=False)), []),
        (Result("error", "it died", log_tail="AssertionError", crashes=1), []),
        (Result("measured"), []),  # An evaluation that regressed.
    ],
)
def test_a_shipped_signature_explains_its_own_bug_and_no_other(result, explained_by):
    listed = read_known_failures("builtin")
    assert [index for index, known in enumerate(listed) if known.failure.explains(result)] == explained_by


@pytest.mark.parametrize(
    ("phase", "first_context", "fits"), [("decode", 1, True), ("prefill", 1, False), (None, 2, False)]
)
def test_a_signature_may_name_the_phase_and_the_first_context(phase, first_context, fits):
    assert Signature(phase=phase, first_context=first_context).fits(wrong(STALE_STATE)) == fits


@pytest.mark.parametrize(
    ("conditions", "wrong_steps", "is_excused"),
    [((DRAFT_OVER_PARTS,), 0, True), ((), 0, False), ((DRAFT_OVER_PARTS,), 4, False)],
)
def test_wrong_drafts_are_excused_only_after_chunks_and_beside_right_answers(conditions, wrong_steps, is_excused):
    drafts = Drafts(100, 5, 2.0, (70, 90), conditions)
    fault = replace(STALE_STATE, contexts=(17, 36), conditions=conditions)
    result = Result("measured", trace=Trace(SPEC, 0, 1.0, wrong_steps=wrong_steps, fault=fault, drafts=drafts))
    assert any(entry.failure.explains(result) for entry in read_known_failures("builtin")) == is_excused


@pytest.mark.parametrize(("speculation", "matches"), [("eagle", True), ("eagle-2:org/head", True), ("eagle3", False)])
def test_a_method_of_speculation_matches_with_any_tokens_and_model(speculation, matches):
    listed = ListedFailure({"speculation": ["eagle"]}, None)
    assert listed.matches(Cell("org/model", "cpu", "gsm8k", "float32", speculation=speculation)) == matches
