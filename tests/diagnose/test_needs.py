"""Which needs are stated, and which kinds are named."""

from dataclasses import replace

import pytest

from harness.core.evidence import Geometry, GroupGeometry
from harness.core.serve_command import ServeCommand
from harness.diagnose.changes import changed
from harness.diagnose.search.locate import SIGNS
from harness.diagnose.search.needs import Edit, Outcome, Profile, needs_in_words, run_experiments
from harness.diagnose.search.rank import ONLY_OF, PROBED_SIGNS, SIGNATURES, TRACED_SIGNS, fitting_kinds
from harness.diagnose.search.trials import Change, Feature, Setup

PLAIN = GroupGeometry("FullAttentionSpec", 4, block_tokens=16, kernel_block_tokens=16, page_bytes=6144)
GEOMETRY = Geometry(blocks=1000, chunk_tokens=256, max_model_tokens=2048, groups=(PLAIN,))
# A prompt of 300 tokens, which is prefilled in two chunks. Its first decode step is wrong.
LONG_PROMPT = Profile(
    setup=Setup(()),
    geometry=GEOMETRY,
    prompt_tokens=(300,),
    longest_sequence=302,
    together=False,
    preempted=False,
    chunked=True,
    cache_hit=False,
    recycled=False,
    half_of_pool=False,
    right_up_to=256,
    only_phase="decode",
)


def experiments_of(profile, rerun):
    experiments = run_experiments(profile, rerun, lambda _: None)
    return needs_in_words(experiments), {experiment.name: experiment.failure for experiment in experiments}


def test_a_decode_bug_past_256_tokens_stays_with_one_chunk():
    needs, outcomes = experiments_of(LONG_PROMPT, lambda setup, edit: Outcome(edit is Edit.NONE, GEOMETRY))
    assert (needs, outcomes["long prompt"]) == (("a context over 256 tokens, in decode",), "stays")


def test_a_bug_that_goes_with_one_chunk_needs_a_second():
    needs, _ = experiments_of(LONG_PROMPT, lambda setup, edit: Outcome(setup.change is None, GEOMETRY))
    assert needs == ("a prompt beyond one chunk",)


def test_without_trials_nothing_is_needed():
    needs, outcomes = experiments_of(LONG_PROMPT, lambda setup, edit: None)
    assert (needs, set(outcomes.values())) == ((), {"untested"})


def test_a_change_that_the_engine_overruled_tests_nothing():
    split = replace(GEOMETRY, groups=(replace(PLAIN, block_tokens=528),))
    _, outcomes = experiments_of(replace(LONG_PROMPT, geometry=split), lambda setup, edit: Outcome(True, split))
    assert outcomes["split"] == "untested"


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("--enable-prefix-caching", Change(Feature.PREFIX_CACHING), "--no-enable-prefix-caching"),
        ("--long-prefill-token-threshold 8", Change(Feature.CHUNKS, 400), "--max-num-batched-tokens 400"),
        ("--hf-overrides.sliding_window 8", Change(Feature.WINDOW), "--disable-sliding-window"),
        (
            '--hf-overrides {"a":1}',
            Change(Feature.NARROW_WINDOW, 300),
            """--hf-overrides '{"a": 1, "sliding_window": 300}'""",
        ),
    ],
)
def test_a_change_replaces_the_flags_that_would_undo_it(before, change, after):
    assert changed(ServeCommand("m", tuple(before.split())), change).shell() == f"vllm serve m {after}"


def test_further_signs_are_known_ones():
    assert {*TRACED_SIGNS, *PROBED_SIGNS}.union(*ONLY_OF.values()) <= SIGNATURES.keys()
    assert set(ONLY_OF).union(*TRACED_SIGNS.values(), *PROBED_SIGNS.values()) <= SIGNS.keys()


@pytest.mark.parametrize(
    ("observed", "kinds"),
    [
        ({"padding", "most steps"}, ["padded-page-stride"]),
        ({"padding", "most steps", "long context"}, []),
        ({"padding", "most steps", "some heads"}, []),
        ({"padding"}, []),
        ({"window", "beyond window", "long prompt", "chunked", "prefill", "company", "same batch"}, ["early-free"]),
        ({"long prompt", "chunked", "prefill"}, ["chunk-offset"]),
    ],
)
def test_a_kind_is_named_only_if_it_explains_all_that_was_found(observed, kinds):
    assert [suspect.kind for suspect in fitting_kinds(observed, traced=True)] == kinds
