"""Errors that reach the user as a message, and the process's exit codes."""

from collections.abc import Iterable
from difflib import get_close_matches

EXIT_OK, EXIT_REGRESSION, EXIT_USAGE, EXIT_NO_VERDICT = 0, 1, 2, 3


class UsageError(Exception):
    """Bad usage or input: printed without a traceback, exit code 2."""


def unknown(what: str, name: object, valid: Iterable[str]) -> UsageError:
    names = list(valid)
    spellings = {option.lower(): option for option in names}
    close = get_close_matches(str(name).lower(), spellings, n=1)
    hint = f" Did you mean {spellings[close[0]]}?" if close else ""
    return UsageError(f"unknown {what} '{name}'.{hint} Valid: {', '.join(names)}")


def choose(what: str, name: str, valid: Iterable[str]) -> str:
    """The valid spelling of `name`, whatever its letter case."""
    spellings = {option.lower(): option for option in valid}
    if name.strip().lower() not in spellings:
        raise unknown(what, name, spellings.values())
    return spellings[name.strip().lower()]
