"""Defines the exit codes, and the errors that reach the user as a message."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from difflib import get_close_matches

from harness.util.text import printable

EXIT_OK = 0
EXIT_REGRESSION = 1
EXIT_USAGE = 2
EXIT_NO_VERDICT = 3
FEW_KEYS = 12


class UsageError(Exception):
    """Reports bad usage or input, which is printed without a traceback and exits with 2."""


def warn(message: object) -> None:
    """Prints a message on stderr, with its control characters spelled out."""
    print(f"kvharness: {printable(str(message))}", file=sys.stderr)


def _did_you_mean(name: str, valid: Iterable[str], most: int) -> str:
    """Suggests near names. Dotted keys also match by their last part: `shots` finds `accuracy.shots`."""
    name = name.lower()
    spellings = {option.lower(): option for option in valid}
    same_ending = [option for option in spellings if option.endswith("." + name.rpartition(".")[2])]
    nearest = list(dict.fromkeys(same_ending + get_close_matches(name, spellings, most)))[:most]
    if not nearest:
        return ""
    best, *others = (spellings[option] for option in nearest)
    return f" Did you mean {best}?" + "".join(f" Or {other}?" for other in others)


def unknown(what: str, name: object, valid: Iterable[str]) -> UsageError:
    names = list(valid)
    return UsageError(f"unknown {what} '{name}'.{_did_you_mean(str(name), names, 1)} Valid: {', '.join(names)}")


def unknown_key(key: str, valid: Iterable[str], what: str = "key") -> UsageError:
    """Names the nearest keys only, unless none is near and there are just a few."""
    names = list(valid)
    hint = _did_you_mean(key, names, 3)
    if not hint and len(names) <= FEW_KEYS:
        return unknown(what, key, names)
    return UsageError(f"unknown {what} '{key}'.{hint or ' `kvharness sweep --help` shows the main keys.'}")


def choose(what: str, name: str, valid: Iterable[str]) -> str:
    """Returns the valid spelling of `name`, whatever its letter case."""
    spellings = {option.lower(): option for option in valid}
    if name.strip().lower() not in spellings:
        raise unknown(what, name, spellings.values())
    return spellings[name.strip().lower()]
