"""Chooses each next cell from the map, and from what the cells so far have run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.checkout.cell_map import CellMap, has_run
from harness.checkout.changes import Change, Target
from harness.engine.build import Build
from harness.engine.lines import LinesByPhase

# Budgets count the map's seconds, so that a slow machine checks as much as a fast one.
FOR_LINES_S = 300
FOR_AFFECTED_S = 200
FOR_VARIETY_S = 150
ALWAYS_RUN = 2  # The first so many cells that run a change are run, whatever they cost.
TRIES = 2  # Of cells that should have run a statement, and did not.


def _in_most(sets: Iterable[set[str]], names: Sequence[str]) -> str | None:
    """Returns the first of the names that are in the most sets, or None if none is in any."""
    counts: Counter[str] = Counter()
    for each in sets:
        counts.update(each)
    return max((name for name in names if counts[name]), key=counts.__getitem__, default=None)


class Chooser:
    """Keeps track of the statements that have run. With a map that has no files, every cell may run any of them."""

    def __init__(self, changes: Sequence[Change], cell_map: CellMap, build: Build) -> None:
        self.changes = changes
        self.map = cell_map
        self.seconds = {cell.name: cell.seconds for cell in cell_map.cells}
        self.tries = TRIES if cell_map.files else len(self.seconds)
        self.tried: set[str] = set()
        self.ran: set[Target] = set()
        self.expected: dict[Target, set[str]] = {}
        self.affected: list[set[str]] = []
        for change in changes:
            self.affected += [cell_map.reaching(change.file, [each]) for each in change.affected]
            for target in change.deciding:
                cells = cell_map.reaching(change.file, target.like or [target.statement])
                self.expected[target] = cells or cell_map.nearest(change.file, target.statement.scope, build)

    @property
    def unreached(self) -> list[Change]:
        return [change for change in self.changes if self.ran.isdisjoint(change.deciding)]

    @property
    def missing(self) -> list[Target]:
        """Lists the changed statements that have not run, and all targets of the changes that none has reached."""
        unreached = self.unreached
        targets = []
        for change in self.changes:
            for target in change.targets:
                if target not in self.ran and (target.is_changed or change in unreached):
                    targets.append(target)
        return targets

    def _hopes(self, targets: Iterable[Target]) -> list[set[str]]:
        hopes = [self.expected.get(target, set()) for target in targets]
        return [cells for cells in hopes if len(cells & self.tried) < self.tries]

    def next_cell(self) -> str | None:
        """Returns the cell that serves the most urgent aim for which there is still time."""
        of_unreached = [target for change in self.unreached for target in change.deciding]
        relevant = set().union(*self.expected.values())
        most_telling = [name for name in self.seconds if name in relevant][:ALWAYS_RUN]
        aims = [
            (self._hopes(of_unreached), math.inf),
            (self._hopes(self.missing), FOR_LINES_S),
            ([set(most_telling)], math.inf),
            ([cells for cells in self.affected if cells.isdisjoint(self.tried)], FOR_AFFECTED_S),
            ([relevant], FOR_VARIETY_S),
        ]
        spent_s = sum(self.seconds[name] for name in self.tried)
        untried = [name for name in self.seconds if name not in self.tried]
        for sets, budget_s in aims:
            affordable = [name for name in untried if spent_s + self.seconds[name] <= budget_s]
            if name := _in_most(sets, affordable):
                self.tried.add(name)
                return name
        return None

    def cell_for_more_requests(self, passed: Iterable[str]) -> str | None:
        """Names the quickest of the cells that passed and should have run the most of what is still missing."""
        hopes = [self.expected.get(target, set()) for target in self.missing]
        return _in_most(hopes, sorted(self.seconds.keys() & passed, key=lambda name: (self.seconds[name], name)))

    def note(self, ran: LinesByPhase, snapshot: Path) -> None:
        """Takes in the lines of a cell whose answers were judged."""
        for change in self.changes:
            for target in change.targets:
                in_steps = self.map.runs_in_steps(target.file, target.statement)
                if has_run(target.statement, target.file, snapshot / target.file, ran, in_steps):
                    self.ran.add(target)

    def forecast(self) -> list[str]:
        """Lists the cells that would be chosen if each ran what the map expects."""
        names = []
        while name := self.next_cell():
            names.append(name)
            self.ran.update(target for target, cells in self.expected.items() if name in cells)
        return names
