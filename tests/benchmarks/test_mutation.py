"""The sampling of mutants, their switching, and the search that decides which of them was caught."""

import ast
import json
import shlex
from importlib import import_module

import pytest

from benchmarks.edits.deployment import small_cell
from benchmarks.mutation import run, switch
from benchmarks.mutation.engine import CRASH, HANG, PASS, WRONG, Engine, Outcome
from benchmarks.mutation.mutants import Mutant, draw, mutated, places, statements
from benchmarks.mutation.search import Fate, Fates, Search
from benchmarks.table import Table
from harness.util.errors import UsageError

SOURCE = '''\
LIMIT = 1 + 2


def blocks(tokens: int | None = 4) -> int:
    """Counts."""
    assert tokens > 0
    logger.debug("%d", tokens + 1)
    sizes: tuple[int, ...] | list[5] = (
        16,
    )
    for size in (
        sizes
    ):
        if not tokens:
            raise ValueError(tokens - 1)
    return tokens // size
'''


def mutants_of(source):
    return [mutant for place in places("toy.py", source) for mutant in place]


def test_only_statements_that_compute_are_mutated_and_no_line_moves():
    assert set(statements("toy.py", SOURCE).values()) == {8, 11, 14, 16}
    changed = set()
    for mutant in mutants_of(SOURCE):
        source = mutated(SOURCE, [mutant])
        assert ast.parse(source).body[1].body[-1].lineno == 16
        lines = zip(SOURCE.splitlines(), source.splitlines(), strict=True)
        changed.add(next(" ".join(new.split()) for old, new in lines if old != new))
    returns = {f"return tokens {sign} size" for sign in "+-*%"}
    assert changed == {"15,", "17,", "for size in [] \\", "if tokens:", "if not not tokens:", *returns}


def test_a_seed_gives_one_sample_and_a_fresh_one_shares_no_place_with_it():
    population = list(places("toy.py", "def f(a):\n" + "    a = a + 1\n" * 20))
    first = draw(population, 25, seed=1)
    fresh = draw(population, 15, seed=2, used=first)
    assert first == draw(population, 25, seed=1) != draw(population, 25, seed=2)
    assert len({mutant.name.split()[0] for mutant in first + fresh}) == 40


def test_a_swap_reaches_a_function_that_only_a_closure_holds(tmp_path, monkeypatch):
    source = "def make():\n    def inner(x):\n        return x + 1\n    return inner\n"
    (tmp_path / "swapped_toy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(switch.gc, "freeze", lambda: None)
    held = import_module("swapped_toy").make()
    switch._functions.cache_clear()
    switch.swap("swapped_toy", source.replace("+", "-"))
    assert held(5) == 4


class ToyEngine:
    """Fails in round 1 under `early`, in round 7 under `late`, and under `left` with `right`."""

    forks = True

    def __init__(self, forks_hang):
        self.forks_hang = forks_hang

    def trial(self, mutants, from_start, rounds):
        if self.forks_hang and not from_start:
            return Outcome(HANG)
        names = {mutant.name for mutant in mutants}
        if "early" in names:
            return Outcome(CRASH)
        if ("late" in names or {"left", "right"} <= names) and (rounds or 10) >= 7:
            return Outcome(WRONG, "", [1] * 7)
        return Outcome(PASS)


@pytest.mark.parametrize("forks_hang", [False, True])
def test_a_kill_counts_only_for_a_mutant_that_fails_alone(tmp_path, forks_hang):
    names = ["quiet", "left", "late", "early", "right", "silent"]
    mutants = [Mutant("toy.py", line, line, "", "", name) for line, name in enumerate(names)]
    fates = Fates(tmp_path / "fates.json", mutants)
    Search("toy", ToyEngine(forks_hang), Outcome(PASS, "", [1] * 10), fates, at_start=()).settle(mutants)
    resumed = Fates(tmp_path / "fates.json", mutants)
    assert {name: fate.killed for name, fate in resumed.items() if fate.killed} == {"early": CRASH, "late": WRONG}
    assert all(fate.killed or fate.survived == {"toy": PASS} for fate in resumed.values())


def test_there_is_no_rate_without_labels_and_only_a_harmless_survivor_leaves_it(tmp_path, monkeypatch):
    fates = {"killed": Fate(WRONG), "harmless": Fate(survived={"toy": PASS}), "gpu": Fate(), "missed": Fate()}
    mutants = [Mutant("v1/core/block_pool.py", 1, 1, "", "", name) for name in fates]
    labels = {"killed": ["harmless", "why"], "harmless": ["harmless", "why"], "gpu": ["gpu", "why"]}
    monkeypatch.setattr(run, "LABELS", tmp_path / "labels.json")
    run.LABELS.write_text(json.dumps(labels))
    table = Table("", run.HEADER)
    with pytest.raises(UsageError, match="no rate"):
        run.add_rates(table, mutants, fates)
    assert not table.figures

    run.LABELS.write_text(json.dumps(labels | {"missed": ["missed", "why"]}))
    run.add_rates(table, mutants, fates)
    assert table.figures["Caught, of the mutants that can change an answer"].startswith("1 of 3,")
    assert table.figures["Likewise, without those that need a GPU"].startswith("1 of 2,")
    assert table.figures["Likewise, of those whose line ran"].startswith("1 of 1,")


def edit(file, old, new):
    """Edits the last place where `old` stands."""
    return Mutant(file, 0, run.SOURCES[file].rindex(old), old, new, new)


@pytest.mark.long
@pytest.mark.engine
def test_no_mutants_damage_reaches_the_next_trial(launchers, tmp_path):
    pool = "v1/core/block_pool.py"
    trials = [
        (edit(pool, "block.ref_cnt -= 1", "block.ref_cnt -= None"), CRASH),
        (edit(pool, "block.ref_cnt -= 1", "while True: pass"), HANG),
        (edit("v1/worker/block_table.py", "start = self.num_blocks_per_row[row_idx]", "start = 0"), WRONG),
    ]
    with Engine(shlex.split(small_cell("mha-32", "")), launchers, tmp_path / "server.log") as engine:
        engine.stall_s = 20
        for mutant, status in trials:
            assert engine.trial([mutant]).status == status
            assert engine.trial([], rounds=3).status == PASS
