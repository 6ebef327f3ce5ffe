"""The settings that tell cells apart, and those that tell failing cells from passing ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from itertools import combinations
from typing import Any

from harness.core.cell import AUTO, FLAG_PREFIX, NONE, Cell
from harness.util.text import printable, shell

Axes = dict[str, str]
MAX_TERMS = 3
MAX_AXES_IN_FULL = 4
UNSET = {"padding": NONE, "window_layers": "all"}  # For any other axis, it is `auto`.
FOLLOW_FROM_OTHERS = ("extensions", "layers")
# Titles give the model and the machine, and a fault has its own mark.
NOT_IN_LABELS = ("model", "platform", "fault", *FOLLOW_FROM_OTHERS)


class _WithFlags(Axes):
    """A flag that only other cells set is `auto` in this one."""

    def __missing__(self, name: str) -> str:
        if name.startswith(FLAG_PREFIX):
            return AUTO
        raise KeyError(name)

    def __or__(self, other: Any) -> Any:
        return _WithFlags({**self, **other})


def axes_of(cell: Cell) -> Axes:
    composite = {
        "args": shell(cell.args),
        "env": shell(f"{name}={value}" for name, value in sorted(cell.env.items())),
        "extensions": ", ".join(extension.name for extension in cell.extensions),
    }
    values = {field.name: getattr(cell, field.name) for field in fields(cell) if field.name != "flags"}
    axes = _WithFlags()
    for name, value in (values | composite | cell.features).items():
        axes[name] = AUTO if value is None else printable(str(value)) or NONE
    return axes


def varying(cells: Sequence[Axes]) -> list[str]:
    names = dict.fromkeys(name for cell in cells for name in cell if name not in FOLLOW_FROM_OTHERS)
    return [name for name in names if len({cell[name] for cell in cells}) > 1]


def label_of(cell: Axes, names: Sequence[str]) -> str:
    """Such as `paged block_size=128 padding=align`. A backend's name needs no key.

    Where many axes vary, as between a sweep's `parts`, those that the cell leaves unset are not named.
    """
    names = [name for name in names if name not in NOT_IN_LABELS]
    if len(names) > MAX_AXES_IN_FULL:
        names = [name for name in names if cell[name] != UNSET.get(name, AUTO)]
    words = []
    for name in names:
        if name == "backend" and cell[name] != AUTO:
            words.append(cell[name])
        else:
            words.append(f"{name}={cell[name]}")
    return " ".join(words)


def separating(failing: Sequence[Axes], passing: Sequence[Axes]) -> list[str]:
    """A few conditions that no passing cell meets and that together cover every failing one, or []."""
    if not failing or not passing:
        return []
    names = varying([*failing, *passing])
    subsets = [subset for terms in range(1, MAX_TERMS + 1) for subset in combinations(names, terms)]
    values = {name: list(dict.fromkeys(cell[name] for cell in failing)) for name in names}
    for subset in subsets:  # One cause: the fewest axes whose failing values no passing cell has all of.
        if not any(all(cell[name] in values[name] for name in subset) for cell in passing):
            return [" and ".join(f"{name}={','.join(values[name])}" for name in subset)]
    return _cover(failing, passing, subsets)


def _cover(failing: Sequence[Axes], passing: Sequence[Axes], subsets: list[tuple[str, ...]]) -> list[str]:
    """Several independent causes: greedily, the condition that explains the most failing cells that are left."""

    def conditions(cell: Axes) -> list[tuple[tuple[str, str], ...]]:
        return [tuple((name, cell[name]) for name in subset) for subset in subsets]

    healthy = {condition for cell in passing for condition in conditions(cell)}
    unexplained = [[condition for condition in conditions(cell) if condition not in healthy] for cell in failing]
    causes: list[str] = []
    while unexplained and all(unexplained) and len(causes) < MAX_TERMS:
        votes = Counter(condition for candidates in unexplained for condition in candidates)
        best = max(votes, key=lambda condition: (votes[condition], -len(condition)))
        causes.append(" and ".join(f"{name}={value}" for name, value in best))
        unexplained = [candidates for candidates in unexplained if best not in candidates]
    return [] if unexplained else causes
