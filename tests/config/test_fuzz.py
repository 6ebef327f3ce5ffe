"""Each reader gives a result or a UsageError and nothing else, and the way a file was saved changes nothing."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.api.plan import plan
from harness.config.extensions import read_extension
from harness.config.grid import expand, literal
from harness.config.keys import ALL_KEYS, checked
from harness.config.override_line import axis_values, parse_override
from harness.config.presets import GLOBAL, read_preset
from harness.engine import model_layers
from harness.evals.gsm8k import read_split
from harness.models.config import load_config, read_model
from harness.store.lm_eval_samples import read_sample_file
from harness.util.errors import UsageError
from harness.util.files import MAX_LINES, read_text
from tests.conftest import ONE_CELL

SCALE = 1  # Raise it for a longer hunt.
ROW = {"doc_id": 0, "arguments": [["é\u2028", {}]], "resps": [["a"]], "filter": "f", "exact_match": 1.0}
QWEN = json.loads((Path(__file__).parents[2] / "benchmarks" / "shapes" / "qwen3-next-80b-a3b.json").read_text())


def planned(path):
    with patch.object(model_layers, "find_build", side_effect=UsageError):  # Asking vLLM takes seconds a file.
        json.dumps(plan(path, lengths="1000").details)
    return load_config(read_model(str(path))).to_dict()


def samples(path):
    """Leaves out each row's line number, which blank lines rightly change."""
    filters = read_sample_file(path).filters
    return {(name, doc): replace(row, number=0) for name, rows in filters.items() for doc, row in rows.items()}


# A reader, a sound file, and the names in it whose letter case must not matter.
READERS = {
    "preset": (
        lambda path: read_preset(path, GLOBAL),
        "defaults:\n- override /platform: cpu\nname: é\nmargin: 2.5\nengine: {args: [-a], env: &e {A: 1}}\n"
        "baseline.engine.env: {<<: *e}\nparts:\n- block_size: [16, 32]\nhydra:\n sweeper:\n  params: {tp: '1,2'}\n",
        ("defaults", "platform", "cpu", "margin", "engine", "env", "block_size", "hydra", "params", "tp"),
    ),
    "allocator": (
        lambda path: read_extension.__wrapped__("allocator", path),
        "env: {A: é}\nargs: [--seed, 1]\npython_path: [src]\nneeds_cuda: true\nproof:\n  log: ['a+']\n",
        ("env", "args", "needs_cuda", "true", "proof", "log"),
    ),
    "dataset": (read_split, '{"question": "é\u2028?", "answer": "#### 1"}\n' * 2, ("question", "answer")),
    "samples": (samples, f"{json.dumps(ROW)}\n{json.dumps(ROW | {'doc_id': 1})}\n", tuple(ROW)),
    "config.json": (planned, json.dumps(QWEN, indent=1), (*QWEN, "qwen3_next")),
}
PIECES = st.sampled_from(
    [
        *"[]{}(),:=&*!|>'\"#%@`~?\\-. \t\n\0é0",
        *("*e", "&e ", "<<: ", "!!int ", "!!set ", "---\n", "${", "${name}", "???", "\\ud800", "\\0", "\\U99999999"),
        *("null", "true", "1e999", "NaN", "-1", "9" * 5000, "[" * 200, "range(", "~nobody/"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | PIECES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
each_reader = pytest.mark.parametrize("name", READERS)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "file.json"

    def run(name, content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return READERS[name][0](path)

    return run


@each_reader
@settings(max_examples=12 * SCALE)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n", " \n \n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_the_way_of_saving_changes_nothing(read, name, encoding, newline, case):
    _, sound, names = READERS[name]
    text = sound
    for word in sorted(names, key=len, reverse=True):
        text = text.replace(word, case(word))
    assert read(name, f"\n{text}".replace("\n", newline).encode(encoding)) == read(name, sound)


@each_reader
@settings(max_examples=80 * SCALE)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 6), PIECES.map(str.encode) | st.binary()), max_size=3))
def test_a_damaged_file_is_read_or_refused(read, name, edits):
    content = READERS[name][1].encode()
    for place, removed, inserted in edits:
        start = place % (len(content) + 1)
        content = content[:start] + inserted + content[start + removed :]
    with suppress(UsageError):
        assert read(name, content) is not None


@pytest.mark.parametrize(
    ("name", "sound", "keys"),
    [
        ("preset", {}, (*ALL_KEYS, "defaults", "hydra", "hydra.sweeper.params")),
        ("allocator", {"proof": {"log": ["a"]}}, ("env", "args", "python_path", "class", "packages", "proof")),
        ("dataset", {"question": "a", "answer": "b"}, ("question", "answer")),
        ("samples", ROW, (*ROW, "metrics", "doc")),
        ("config.json", QWEN, (*QWEN, "layer_types", "text_config", "dtype", "sliding_window")),
    ],
    ids=list(READERS),
)
@settings(max_examples=60 * SCALE)
@given(st.data())
def test_any_value_under_a_known_key_is_read_or_refused(read, name, sound, keys, data):
    with suppress(UsageError):
        assert read(name, json.dumps(sound | {data.draw(st.sampled_from(keys)): data.draw(VALUES)})) is not None


OVERRIDES = st.builds(
    "{}{}={}".format,
    st.sampled_from(["", "", "+", "~"]),
    st.sampled_from([*ALL_KEYS, "engine.env.A", "baseline.tp"]),
    st.lists(PIECES, max_size=4).map("".join),
)


@settings(max_examples=150 * SCALE)
@given(OVERRIDES)
def test_an_override_is_read_or_refused(line):
    with suppress(UsageError):
        for each, value in axis_values(parse_override(line)).items():
            checked(parse_override(line).key_or_group, value)
            assert parse_override(each).input_line == each


@settings(max_examples=15 * SCALE)
@given(OVERRIDES)
def test_an_override_gives_a_grid_or_is_refused(line):
    with suppress(UsageError):
        assert expand(["platform=cpu", *ONE_CELL, line]).groups


@settings(max_examples=5 * SCALE)
@given(st.lists(st.sampled_from([*"é ,=$'\"\\(){}[]", "${a}"]), min_size=1, max_size=8).map("".join))
def test_a_literal_is_its_text(text):
    assert expand([*ONE_CELL, literal("runs_dir", text)]).config.runs_dir == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("samples", "\n" * MAX_LINES + "{}", "limit of 1,000,000 lines"),
        ("samples", '{"doc": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*limit of 100 levels"),
        ("dataset", "{}\n" * 100_001, "limit of 100,000 lines"),
        ("dataset", '{"question": "\\ud800", "answer": "a"}', "line 1: .*surrogate"),
        ("config.json", "[" * 10**5, "limit of 100 levels"),
        ("config.json", '{"model_type": "llama",\n"num_hidden_layers": 1000000000}', "line 2: .*limit of 1000"),
        ("config.json", '{"model_type": "llama",\n"hidden_size": "a"}', "line 2: .*hidden_size"),
    ],
    ids=lambda value: value[:12].strip(),
)
def test_an_absurd_file_is_refused_by_its_limit(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_the_limit_on_size_holds_for_files_and_for_streams(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(UsageError, match="limit of 512 MiB"):
        read_text(tmp_path / "huge")
    with pytest.raises(UsageError, match="limit of 4 KiB"):
        read_text(Path("/dev/zero"), 4096)
