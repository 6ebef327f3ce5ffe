"""Which settings an engine gets, which needs are stated, and which kinds are named."""

import shlex
from dataclasses import replace

import pytest

from harness.cases.failure import Failure, Symptom
from harness.cases.trials import Outcome
from harness.core.evidence import Geometry, GroupGeometry
from harness.core.faults import FAULTS
from harness.core.serve_command import ServeCommand
from harness.core.trace import Fault, Round, TracerRequest
from harness.diagnose.search.experiments import (
    NEEDS,
    OF_A_DEPLOYMENT,
    Change,
    Experimenter,
    Feature,
    Setup,
    needs_in_words,
)
from harness.diagnose.search.rank import ONLY_OF, PROBED_SIGNS, SIGNATURES, SIGNS, TRACED_SIGNS, fitting_kinds
from harness.diagnose.settings import Commands, changed

PLAIN = GroupGeometry("FullAttentionSpec", 4, block_tokens=16, kernel_block_tokens=16, page_bytes=6144)
GEOMETRY = Geometry(blocks=1000, chunk_tokens=256, max_model_tokens=2048, groups=(PLAIN,))
# A prompt of 300 tokens, which is prefilled in two chunks. Its first decode step is wrong.
LONG_PROMPT = Failure(Symptom.WRONG, (Round((TracerRequest((1,) * 300, 2),)),), 0, 300, (1, 1), GEOMETRY)
PAST_256 = Fault((0,), (0,), "decode", (257, 2000))


def experiments_of(failure, stays, geometry_of=lambda setup: GEOMETRY):
    def rerun(setup, rounds, plays):
        if stays is None:
            return None
        return Outcome(geometry_of(setup), {Symptom.WRONG: failure} if stays(setup, rounds) else {})

    experiments = Experimenter(Setup(()), failure, PAST_256, frozenset(), rerun, lambda _: None).run_all()
    return needs_in_words(experiments), {experiment.name: experiment.failure for experiment in experiments}


def test_a_decode_bug_past_256_tokens_stays_with_one_chunk():
    needs, outcomes = experiments_of(LONG_PROMPT, lambda setup, rounds: rounds == LONG_PROMPT.rounds)
    assert (needs, outcomes["long prompt"]) == (("a context over 256 tokens, in decode",), "stays")


def test_without_trials_nothing_is_needed():
    needs, outcomes = experiments_of(LONG_PROMPT, None)
    assert (needs, set(outcomes.values())) == ((), {"untested"})


def test_a_change_that_the_engine_overruled_tests_nothing():
    split = replace(GEOMETRY, groups=(replace(PLAIN, block_tokens=528),), async_scheduling=True)
    _, outcomes = experiments_of(replace(LONG_PROMPT, geometry=split), lambda *_: False, lambda _: split)
    assert outcomes["split"] == outcomes["async_scheduling"] == "untested"


@pytest.mark.parametrize("name", ["graphs", "async_scheduling", "tp", "pp", "connector"])
def test_each_feature_of_a_deployment_is_turned_off_in_turn(name):
    prefill = replace(GEOMETRY, role="prefill", tp=2, pp=2)
    deployed = replace(GEOMETRY, cuda_graphs="full", async_scheduling=True, kv_connector="Mine", peers=(prefill,))

    def stays(setup, rounds):
        return setup.change != Change(Feature(name))

    needs, outcomes = experiments_of(replace(LONG_PROMPT, geometry=deployed), stays)
    assert needs == (NEEDS[name],)
    assert outcomes.keys() >= set(OF_A_DEPLOYMENT) - {"dcp"}


@pytest.mark.parametrize(("requests", "highest_block"), [(3, 380), (1, 999)])
def test_high_block_ids_are_a_need_whether_a_history_or_a_narrowed_pool_led_there(requests, highest_block):
    failure = replace(LONG_PROMPT, rounds=LONG_PROMPT.rounds * requests, highest_block=highest_block)
    needs, _ = experiments_of(failure, lambda setup, rounds: not setup.pool or setup.pool.blocks > 256)
    assert needs == ("high block ids",)


def command(line, prefill=None):
    return ServeCommand("m", tuple(shlex.split(line)), prefill=prefill)


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("--enable-prefix-caching", Change(Feature.PREFIX_CACHING), "--no-enable-prefix-caching"),
        ("--long-prefill-token-threshold 8", Change(Feature.CHUNKS, 400), "--max-num-batched-tokens 400"),
        ("--hf-overrides.sliding_window 8", Change(Feature.WINDOW), "--disable-sliding-window"),
        (
            """--hf-overrides '{"a":1}'""",
            Change(Feature.NARROW_WINDOW, 300),
            """--hf-overrides '{"a": 1, "sliding_window": 300}'""",
        ),
        ("-cc.cudagraph_mode=FULL --max-cudagraph-capture-size 8", Change(Feature.GRAPHS), "--enforce-eager"),
        ("--async-scheduling", Change(Feature.ASYNC_SCHEDULING), "--no-async-scheduling"),
        ("-tp 4 -dcp 2 -pp 2", Change(Feature.TP), "-pp 2"),
        ("-tp 4 -dcp 2 -pp 2", Change(Feature.PP), "-tp 4 -dcp 2"),
        ("-tp 4 -dcp 2", Change(Feature.DCP), "-tp 4"),
    ],
)
def test_a_change_replaces_the_flags_that_would_undo_it_on_both_servers(before, change, after):
    connected = f"--kv-transfer-config x {before}"
    decode = changed(command(connected, command(connected)), change)
    assert decode.shell() == decode.prefill.shell() == f"vllm serve m --kv-transfer-config x {after}"


def test_the_prefill_server_goes_with_the_connector():
    pair = command("--kv-transfer-config consumer -tp 2", command("--kv-transfer-config producer --block-size 32"))
    commands = Commands(pair, command(""))
    assert commands.settings == [["--kv-transfer-config"], ["--tensor-parallel-size"], ["--block-size"]]
    assert commands.blended(Setup((1, 2))) == changed(pair, Change(Feature.CONNECTOR)) == command("-tp 2")
    assert commands.blended(Setup((0,))).prefill == command("--kv-transfer-config producer")
    assert commands.described(Setup((0, 2)))[1] == "no --block-size (prefill server: --block-size 32)"


def test_every_kind_has_a_signature_made_of_known_observations():
    assert SIGNATURES.keys() == FAULTS.keys()
    assert all(required | optional <= NEEDS.keys() | SIGNS.keys() for required, optional in SIGNATURES.values())
    assert {*TRACED_SIGNS, *PROBED_SIGNS}.union(*ONLY_OF.values()) <= SIGNATURES.keys()
    assert set(ONLY_OF).union(*TRACED_SIGNS.values(), *PROBED_SIGNS.values()) <= SIGNS.keys()


@pytest.mark.parametrize(
    ("observed", "kinds"),
    [
        ({"padding", "most steps"}, ["padded-page-stride"]),
        ({"padding", "most steps", "long context"}, []),
        ({"padding", "most steps", "graphs"}, []),
        ({"padding", "most steps", "some heads"}, []),
        ({"padding"}, []),
        ({"window", "beyond window", "long prompt", "chunked", "prefill", "company", "same batch"}, ["early-free"]),
        ({"long prompt", "chunked", "prefill"}, ["chunk-offset"]),
    ],
)
def test_a_kind_is_named_only_if_it_explains_all_that_was_found(observed, kinds):
    assert [suspect.kind for suspect in fitting_kinds(observed, traced=True)] == kinds
