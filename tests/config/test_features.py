import json
from dataclasses import replace

import pytest

from harness.analysis.twins import same_axes
from harness.api.overrides import override_lines
from harness.config.grid import expand
from harness.core.evidence import Geometry
from harness.core.serve_command import flag_value, settings_of
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.engine.inspection import feature_mismatches
from harness.engine.refusals import feature_refusal
from harness.store.run import RunFolder
from harness.sweep.identity import label
from tests.config.test_config import grid, one
from tests.conftest import FIXTURES, ONE_CELL

EVERY_FEATURE = (
    *("runner=v1", "prefix_caching=off", "cuda_graphs=full", "chunk_size=64", "async_scheduling=on"),
    *("speculation=ngram", "cascade_attention=on", "kv_connector=OffloadingConnector", "lora=on"),
)


def flag_of(cell, flag):
    return flag_value(settings_of(serve_command(cell)), flag)


def test_the_runner_is_an_axis():
    (group,) = grid(*ONE_CELL, "runner=V1,v2")
    cells = [group.baseline.cell, *(member.cell for member in group.entries)]
    assert [serve_command(cell).env.get("VLLM_USE_V2_MODEL_RUNNER") for cell in cells] == [None, "0", "1"]


def test_what_is_under_test_stays_out_of_the_baseline_even_with_one_value():
    (plain,) = grid(*ONE_CELL)
    (group,) = grid(*ONE_CELL, *EVERY_FEATURE, "flags.max-num-seqs=4", "kv_cache_dtype=fp8")
    assert (group.baseline.cell, group.floor) == (plain.baseline.cell, plain.floor)
    assert len(group.entries[0].cell.features) == len(EVERY_FEATURE) + 1


def test_the_baseline_can_be_given_a_feature_and_still_shares_the_released_keys():
    overrides = ("chunk_size=32", "engine.chunk_tokens=128", "baseline.lora=on", "baseline.flags.max_num_seqs=8")
    (group,) = grid(*ONE_CELL, *overrides, "flags.max-num-seqs=4", "engine.args='--seed 3'")
    flags = ("--max-num-batched-tokens", "--max-num-seqs", "--max-loras", "--seed")
    assert [flag_of(group.baseline.cell, flag) for flag in flags] == ["128", "8", "2", "3"]
    assert [flag_of(group.entries[0].cell, flag) for flag in flags] == ["32", "4", None, "3"]


def test_each_cell_has_its_own_name_and_overrides_and_is_no_twin_of_another():
    (group,) = grid(*ONE_CELL, "prefix_caching=on,off", "flags.max-num-seqs=auto,4")
    first, *others = cells = [member.cell for member in group.entries]
    assert [label(cell).partition("integrated-")[2] for cell in cells] == [
        "prefix_caching",
        "prefix_caching-max-num-seqs_4",
        "no_prefix_caching",
        "no_prefix_caching-max-num-seqs_4",
    ]
    assert not any(same_axes(first, other) for other in others)
    assert [expand(member.overrides).groups[0].entries[0].cell for member in group.entries] == cells


def test_a_cell_that_the_release_stored_is_the_twin_of_one_without_features():
    stored = RunFolder(FIXTURES / "format-1").manifest().entries[1].cell
    axes = [f"{key}={getattr(stored, key)}" for key in ("backend", "block_size", "padding", "dataset")]
    cell = replace(one(*axes), model=stored.model)
    assert same_axes(stored, cell) and not same_axes(stored, replace(cell, speculation="ngram"))


def test_other_spellings_give_the_same_cell(tmp_path):
    expected = one("prefix_caching=off", "lora=on", "cuda_graphs=off", "speculation=ngram", "flags.max-num-seqs=4")
    typed = ("PREFIX_CACHING=False", "lora=YES", "cuda_graphs=Eager", "speculation=NGram", "Flags.--MAX_NUM_SEQS=4")
    keywords = {"prefix_caching": False, "lora": True, "cuda_graphs": "off", "speculation": "ngram"}
    assert one(*typed) == one(*override_lines(keywords | {"flags": {"max_num_seqs": 4}})) == expected

    (tmp_path / "experiment").mkdir()
    preset = "prefix_caching: off\nlora: true\ncuda_graphs: no\nspeculation: ngram\nflags:\n  max_num_seqs: 4\n"
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\n" + preset)
    assert grid(*ONE_CELL, "experiment=mine", config_dir=tmp_path)[0].entries[0].cell == expected


def test_a_dotted_flag_joins_the_json_of_a_feature():
    cell = one("speculation=eagle3-2:some/draft", "flags.speculative-config.enforce_eager=true")
    config = {"method": "eagle3", "num_speculative_tokens": 2, "model": "some/draft", "enforce_eager": True}
    assert json.loads(flag_of(cell, "--speculative-config")) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prefix_caching=maybe", "auto, on, off"),
        ("chunk_size=0", "whole number"),
        ("chunk_size=on", "whole number"),
        ("speculation=ngrams", "Did you mean ngram?"),
        ("speculation=ngram-0", "METHOD[-TOKENS]"),
        ("kv_connector=OffloadConnector", "OffloadingConnector"),
        ("flags.max-num-seq=4", "Did you mean max-num-seqs?"),
        ("flags.max-num-seqs=", "has no value"),
        ("flags.a b=1", "not the name of a flag"),
        ("flags.api-key=abc", "Export it"),
    ],
)
def test_a_bad_value_is_refused(cli, override, message):
    code, _, error = cli("sweep", "--dry-run", "platform=cpu", override)
    assert (code, message in error) == (2, True), error


def test_an_engine_that_resolved_other_features_or_does_not_say_is_not_measured():
    cell = one(*EVERY_FEATURE)
    as_asked = Geometry(
        runner="v1",
        prefix_caching=False,
        cuda_graphs="full",
        chunk_tokens=64,
        async_scheduling=True,
        speculation="ngram",
        draft_tokens=3,
        cascade_attention=True,
        kv_connector="OffloadingConnector",
        max_loras=2,
    )
    assert feature_mismatches(cell, as_asked) == []
    assert feature_mismatches(cell, replace(as_asked, cuda_graphs="piecewise")) == [
        "asked for cuda_graphs=full, but the engine used piecewise"
    ]
    assert len(feature_mismatches(cell, None)) == len(EVERY_FEATURE)


@pytest.mark.parametrize("feature", ["cascade_attention=on", "speculation=medusa"])
def test_what_needs_a_gpu_is_unsupported_on_a_cpu(feature):
    cell = one(feature)
    assert feature_refusal(cell, find_build(None))
    assert feature_refusal(replace(cell, platform="gpu"), find_build(None)) is None
