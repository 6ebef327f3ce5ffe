"""From two versions of a file to the statements that should run, and to the cells that run them."""

import pytest

from benchmarks.checkout import CASES
from harness.checkout.cell_map import CellMap, MeasuredCell
from harness.checkout.cells import CELLS, plugin_overrides
from harness.checkout.changes import changes_in
from harness.checkout.choice import Chooser
from harness.engine.build import Build, find_build

FILE = "vllm/core/pool.py"
SOURCE = '''\
LIMIT = 4


class Pool:
    def __init__(self):
        self.size = 8

    def take(self, n, quantised):
        """Takes blocks."""
        scale = 1
        if n > LIMIT:
            raise ValueError("too many")
        if quantised:
            n = n * scale
        return n

    def sample(self):
        return 0


class OnGpu:
    def forward(self):
        return 1
'''


def changes(old, new):
    assert SOURCE.count(old) == 1
    return changes_in(FILE, SOURCE.encode(), SOURCE.replace(old, new).encode())


@pytest.fixture
def chooser(tmp_path):
    """Makes a chooser from the map of four cells. Only the last is quantised, and only warm-up samples."""
    path = tmp_path / FILE
    path.parent.mkdir(parents=True)
    path.write_text(SOURCE)
    build = Build(tmp_path / "vllm", {"vllm": "1.0"})
    runs = {}
    for name in ("a", "b", "c", "fp8"):
        checked = {10, 11, 13, 15, 14} if name == "fp8" else {10, 11, 13, 15}
        runs[MeasuredCell(name, 60)] = {"checked": {path: checked}, "start-up": {path: {6}}, "warm-up": {path: {18}}}
    cell_map = CellMap.measured(build, runs)
    return lambda found, version="1.0": Chooser(found, cell_map, Build(build.folder, {"vllm": version}))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Takes blocks.", "Takes\nsome."),
        ("scale = 1", "scale = (  # One.\n 1)"),
        (SOURCE, "\ufeff" + SOURCE.replace("\n", "\r\n")),
    ],
)
def test_comments_docstrings_and_formatting_are_no_change(old, new):
    assert changes(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "scope", "lines"),
    [
        ("n * scale", "n // scale", "Pool.take", [14]),
        ("        return n", "            return n", "Pool.take", [15]),
        ("        scale = 1\n", "", "Pool.take", [10]),
        ("too many", "over the limit", "Pool.take", [9]),
        ("n, quantised", "n, quantised=True", "Pool.take", [9]),
        ("LIMIT = 4", "LIMIT = 5", "", [11]),
        ("    def sample(self):\n        return 0\n", "", "Pool.sample", [6, 9]),
    ],
)
def test_each_kind_of_change_has_lines_that_show_that_it_ran(old, new, scope, lines):
    (change,) = changes(old, new)
    assert (change.scope, [target.statement.lines[0] for target in change.deciding]) == (scope, lines)


@pytest.mark.parametrize(
    ("old", "new", "cells"),
    [
        ("return n", "return +n", ["a", "b"]),
        ("n * scale", "n // scale", ["fp8"]),
        ("scale = 1", "scale = 2", ["a", "b", "fp8"]),
        ("if quantised:", "if False:", ["a", "b", "fp8"]),
        ("    def sample(", "    def new(self):\n        return 2\n\n    def sample(", ["a", "b"]),
        ("return 1", "return 2", []),
    ],
)
def test_cells_follow_the_changed_lines_and_what_they_feed(chooser, old, new, cells):
    assert chooser(changes(old, new)).forecast() == cells


def test_what_never_ran_is_tried_under_another_vllm_and_in_a_new_file(chooser):
    assert chooser(changes("return 1", "return 2"), "1.1").forecast() == ["a", "b"]
    assert chooser(changes_in("vllm/core/new.py", None, SOURCE.encode())).next_cell() == "a"


@pytest.mark.parametrize(
    ("old", "new", "line", "phases"),
    [
        ("return n", "return +n", 15, {"checked"}),
        ("size = 8", "size = 9", 6, {"checked", "start-up"}),
        ("return 0", "return 3", 18, {"checked", "start-up"}),
        (
            "def sample(self):",
            "def sample(self): return 0\n    def capture(self):",
            19,
            {"checked", "start-up", "warm-up"},
        ),
    ],
)
def test_a_line_counts_only_in_the_phase_that_its_function_is_for(chooser, tmp_path, old, new, line, phases):
    for phase in ("checked", "start-up", "warm-up"):
        choosing = chooser(changes(old, new))
        choosing.note({phase: {tmp_path / FILE: {line}}}, tmp_path)
        assert (not choosing.unreached) == (phase in phases)


def test_the_shipped_map_has_every_cell():
    assert [cell.name for cell in CellMap.load().cells] == list(CELLS)


@pytest.mark.parametrize(
    ("case", "needed"),
    [
        ("page-id-once-a-tile", "block_size=48"),
        ("values-take-the-keys-scale", "kv_cache_dtype=fp8"),
        ("window-skips-one-more", "window="),
        ("block-table-is-a-copy", "cuda_graphs=on"),
        ("cuda-only", None),
    ],
)
def test_the_shipped_map_leads_to_a_cell_that_shows_each_bug(case, needed):
    file, old, new, _ = CASES[case]
    build = find_build(None)
    source = (build.folder / file).read_text()
    found = changes_in(f"vllm/{file}", source.encode(), source.replace(old, new).encode())
    cells = Chooser(found, CellMap.load(), build).forecast()
    assert found and (any(needed in CELLS[name] for name in cells) if needed else cells == [])


def test_a_plugins_last_backends_and_connectors_are_found():
    modules = {
        "p/base.py": b"from vllm.v1.attention.backend import AttentionBackend as B\nclass Common(B): pass",
        "p/__init__.py": b"from p import base\nclass One(base.Common): pass\nclass Two(base.Common): pass",
        "p/store.py": b"from p.x import StorageBackend\nclass Disk(StorageBackend): pass",
        "c.py": b"from vllm.x import KVConnectorBase_V1\nclass Mine(KVConnectorBase_V1): pass",
    }
    assert plugin_overrides(modules) == ["backend=p.One,p.Two", "kv_connector=c.Mine"]
