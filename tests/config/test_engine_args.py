"""No setting is dropped or changed without a word."""

import json
import unicodedata

import pytest

from harness.config.grid import expand
from harness.util.errors import UsageError
from tests.conftest import ONE_CELL

FLAG = "--compilation-config"
JSON = '{"cudagraph_mode": "NONE", "custom_ops": ["+rms_norm", "a\\\\b"], "debug": true}'


def cells(*overrides, folder=None):
    """Each is also checked against its own stored overrides."""
    (family,) = expand(["platform=cpu", *ONE_CELL, *overrides], folder).groups
    for member in family.entries:
        stored = [line for line in member.overrides if not line.startswith("--config-dir")]
        (again,) = expand(stored, folder).groups
        assert [each.cell for each in again.entries] == [member.cell]
    return [member.cell for member in family.entries]


def flags(*overrides, folder=None):
    return [" ".join(cell.args) for cell in cells(*overrides, folder=folder)]


@pytest.fixture
def preset(tmp_path):
    def write(text):
        (tmp_path / "experiment").mkdir()
        (tmp_path / "experiment" / "mine.yaml").write_text(text)
        return tmp_path

    return write


@pytest.mark.parametrize(
    "typed",
    [
        f"'{FLAG} {JSON}'",
        f"{FLAG} {JSON}",
        f"{FLAG} '{JSON}'",
        f'"{FLAG} {JSON}"',
        f"'{FLAG} '{JSON}''",
        f"[{FLAG},{JSON}]",
        f"[{FLAG}, '{JSON}']",
        f"['{FLAG} {JSON}']",
    ],
)
def test_json_keeps_its_quotes(typed):
    (cell,) = cells(f"engine.args={typed}")
    assert cell.args == (FLAG, JSON)


@pytest.mark.parametrize(
    "text",
    [
        f"engine.args: |\n  {FLAG} {JSON}",
        f"engine.args: [{FLAG}, {JSON}]",
        f"engine.args: [{FLAG}, '{JSON}']",
        f"hydra.sweeper.params:\n  engine.args: '{FLAG} {JSON}'",
        f"parts:\n- engine.args: [{FLAG}, {JSON}]",
    ],
)
def test_json_keeps_its_quotes_in_a_preset(preset, text):
    (cell,) = cells("experiment=mine", folder=preset(text))
    assert (cell.args[0], json.loads(cell.args[1])) == (FLAG, json.loads(JSON))


def test_a_dry_run_shows_the_json(cli):
    code, output, _ = cli("sweep", "--dry-run", f"""engine.args='{FLAG} {{"cudagraph_mode":"NONE"}}'""")
    assert (code, f"""{FLAG} '{{"cudagraph_mode":"NONE"}}'""" in output) == (0, True)


def test_json_can_be_swept_and_joined_to_its_flag():
    swept = flags('engine.args=-cc={"mode":0,"a":"b"},--allowed-origins ["*"]')
    assert swept == ['-cc={"mode":0,"a":"b"}', '--allowed-origins ["*"]']


@pytest.mark.parametrize(
    ("typed", "message"),
    [(f"'{FLAG} {{cudagraph_mode:NONE}}'", "is not JSON"), ("--cudagraph-capture-sizes 1,2", "'2', which is no flag")],
)
def test_a_value_that_was_taken_apart_is_refused(typed, message):
    with pytest.raises(UsageError, match=message):
        cells(f"engine.args={typed}")


def test_a_no_break_space_parts_words(preset):
    (cell,) = cells("experiment=mine", folder=preset("engine.args: --seed\u00a01"))
    assert cell.args == ("--seed", "1")


def test_words_and_variables_stay_as_typed():
    (cell,) = cells("engine.args=[--revision,1.10,-cc.debug,true]", "engine.env={A: 1.10}", "engine.env={B: true}")
    assert cell.args == ("--revision", "1.10", "-cc.debug", "true")
    assert cell.env == {"A": "1.10", "B": "true"}


def test_a_swept_mapping_adds_to_the_presets(preset):
    swept = cells("experiment=mine", "engine.env={B: x},{B: y}", folder=preset("engine.env.A: a"))
    assert [cell.env for cell in swept] == [{"A": "a", "B": "x"}, {"A": "a", "B": "y"}]


def test_plus_adds_flags(capsys):
    assert flags("+engine.args=--a", "+engine.args=[--b,'x y']") == ["--a --b x y"]
    assert flags("engine.args=--a,--b", "+engine.args='',--c") == ["--a", "--a --c", "--b", "--b --c"]
    assert flags("engine.args=--a", "+engine.args='--seed ${accuracy.seed}'") == ["--a --seed 0"]
    assert capsys.readouterr().err == ""


def test_plus_adds_to_a_presets_flags_and_axes(preset):
    folder = preset("baseline.engine.args: [--x]\nparts:\n- engine.args: --a,--b\n- {}")
    added = ["experiment=mine", "+engine.args=--c", "+baseline.engine.args=--y"]
    assert flags(*added, folder=folder) == ["--a --c", "--b --c", "--c"]
    assert expand(added, folder).groups[0].baseline.cell.args == ("--x", "--y")
    (cell, *_) = expand(["experiment=hybrid-falcon", "+engine.args=--c"]).groups[0].entries
    assert (cell.cell.args[0], cell.cell.args[-1]) == ("--no-enable-prefix-caching", "--c")


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (
            ["experiment=hybrid-falcon", "engine.args='--max_num_seqs 8'"],
            "before it: --no-enable-prefix-caching, --kv-cache-memory-bytes 17179869184.",
        ),
        (["engine.args=--a", "engine.args=--b"], "drops the flags set before it: --a."),
        (
            ["platform=cpu", "engine.args='--block-size 128'"],
            "given twice: vLLM takes --block-size 128 and drops --block-size 16",
        ),
        (["platform=cpu", "engine.env.KVHARNESS_PADDING=double"], "replaces the cell's own KVHARNESS_PADDING=align"),
    ],
)
def test_what_is_dropped_is_named(cli, overrides, note):
    code, _, error = cli("sweep", "--dry-run", *overrides)
    assert (code, error.count(note)) == (0, 1), error


@pytest.mark.parametrize("name", [unicodedata.normalize("NFD", "été-việt"), "परीक्षण", "ทดสอบที่", "نیم\u200cشب"])
def test_a_name_may_hold_combining_marks(name):
    grid = expand([*ONE_CELL, f"name={name}"])
    assert (grid.config.name, len(grid.groups)) == (name, 1)
