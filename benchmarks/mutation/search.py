"""Sends each mutant to the cells that run its line, until one of them kills it. What is known stays on disk."""

import json
import sys
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.mutation.engine import INCONCLUSIVE, KILLS, PASS, Engine, Outcome
from benchmarks.mutation.mutants import Mutant
from harness.util.files import write_atomic

SCREENED_S = 7  # Of a healthy run.
STALL_S = 6
SPARE_ROUNDS = 2


@dataclass
class Fate:
    """`killed` is one of `KILLS`, or empty. `survived` maps cells to `pass` or `inconclusive`."""

    killed: str = ""
    cell: str = ""
    reason: str = ""
    screened: bool = False
    disturbs: bool = False  # It has failed a group without being killed, and runs alone from then on.
    survived: dict[str, str] = field(default_factory=dict)


class Fates(dict[str, Fate]):
    def __init__(self, path: Path, mutants: Sequence[Mutant]) -> None:
        super().__init__({mutant.name: Fate() for mutant in mutants})
        self.path = path
        if path.exists():
            self.update(TypeAdapter(dict[str, Fate]).validate_json(path.read_text()))

    def save(self) -> None:
        write_atomic(self.path, json.dumps({name: asdict(fate) for name, fate in self.items()}, indent=1))


def groups_of(mutants: Sequence[Mutant]) -> Iterator[list[Mutant]]:
    """Puts the mutants into as few groups as it takes to keep those of one statement apart."""
    left = list(mutants)
    while left:
        by_statement = {(mutant.file, mutant.statement): mutant for mutant in left}
        group = list(by_statement.values())
        left = [mutant for mutant in left if mutant not in group]
        yield group


class Search:
    """Tries mutants on one cell. A kill counts only for a mutant on its own. Those in `at_start` need a new server."""

    def __init__(self, cell: str, engine: Engine, healthy: Outcome, fates: Fates, at_start: Collection[Mutant]) -> None:
        self.cell = cell
        self.engine = engine
        self.fates = fates
        self.at_start = at_start
        seconds = healthy.round_seconds
        self.screened_rounds = None
        if sum(seconds) > SCREENED_S:
            self.screened_rounds = 1 + sum(end < SCREENED_S for end in accumulate(seconds))
        self.sound_rounds = 0
        engine.stall_s = STALL_S + 2 * max(seconds)

    def settle(self, mutants: Sequence[Mutant]) -> None:
        """Most mutants fail at once, so a new one first runs alone for a few seconds. The rest run together."""
        groups = []
        new = []  # These are the likeliest to fail, and a small group is quick to bisect.
        proven = []
        for mutant in sorted(mutants, key=lambda mutant: mutant in self.at_start):
            fate = self.fates[mutant.name]
            if not fate.screened:
                self._trial([mutant], self.screened_rounds)
                fate.screened = True
            if fate.killed or self.cell in fate.survived:
                continue
            if fate.disturbs or INCONCLUSIVE in fate.survived.values():
                groups.append([mutant])
            elif fate.survived:
                proven.append(mutant)
            else:
                new.append(mutant)
        groups += [*groups_of(proven), *groups_of(new)]
        while groups:
            group = groups.pop()
            outcome = self._trial(group, from_start=True)
            if outcome.status == PASS or len(group) == 1:
                continue
            place = self._first_to_fail(group, outcome)
            suspect = group.pop(place)
            self.fates[suspect.name].disturbs = True
            is_cleared = not self.fates[suspect.name].killed and self._trial([suspect], from_start=True).status == PASS
            if is_cleared and place == len(group):  # The failure has not come again, so it may have any cause.
                groups += filter(None, (group[::2], group[1::2]))
            else:
                groups.append(group)

    def _first_to_fail(self, group: list[Mutant], failure: Outcome) -> int:
        """Bisects for the mutant with which the group begins to fail, and plays no further than the failure."""
        rounds = len(failure.round_seconds) + SPARE_ROUNDS

        def fails(place: int) -> bool:
            return self._trial(group[: place + 1], rounds, from_start=not failure.round_seconds).status != PASS

        return bisect_left(range(len(group) - 1), True, key=fails)

    def _trial(self, mutants: Sequence[Mutant], rounds: int | None = None, from_start: bool = False) -> Outcome:
        started = time.monotonic()
        from_start = from_start or not self.engine.forks or any(mutant in self.at_start for mutant in mutants)
        outcome = self.engine.trial(mutants, from_start, rounds)
        if outcome.status != PASS and not from_start and not self._fork_is_sound(len(outcome.round_seconds) + 1):
            self.engine.forks = False
            outcome = self.engine.trial(mutants, True, rounds)
        what = mutants[0].name if len(mutants) == 1 else f"{len(mutants)} mutants"
        took = f"{len(outcome.round_seconds)} rounds, {time.monotonic() - started:.1f} s"
        print(f"{self.cell}: {what}: {outcome.status} ({took}) {outcome.reason[:120]}", file=sys.stderr)
        if len(mutants) == 1 and outcome.status in KILLS:
            fate = self.fates[mutants[0].name]
            fate.killed, fate.cell, fate.reason = outcome.status, self.cell, outcome.reason
        elif rounds is None and (outcome.status == PASS or len(mutants) == 1):
            for mutant in mutants:
                self.fates[mutant.name].survived[self.cell] = outcome.status
        self.fates.save()
        return outcome

    def _fork_is_sound(self, rounds: int) -> bool:
        """Says whether a fork without mutants gets as far as one that has failed. With n-gram drafts it hangs."""
        if rounds > self.sound_rounds and self.engine.trial((), False, 2 * rounds).status == PASS:
            self.sound_rounds = 2 * rounds
        return rounds <= self.sound_rounds
