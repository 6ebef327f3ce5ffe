"""The one detector of tokens, keys and passwords: refused in configuration, blanked in logs and error messages.

Evidence is never searched: a model's answer that happens to hold such text is a result.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from harness.util.errors import UsageError

BLANK = "***"
MIN_CHARS = 8


def _unless_after(word: str, qualifiers: str) -> str:
    """A pattern for `word`, except as in `eos_token` or `cache-key`."""
    exceptions = "".join(f"(?<!(?<![a-z]){qualifier}[-_])" for qualifier in qualifiers.split())
    return f"(?={word}){exceptions}{word}"


_TOKEN = _unless_after(
    "token", "bos eos pad unk sep cls mask stop start end first last next new max per special image video audio think"
)
_KEY = _unless_after(
    "keys?",
    "cache build step job run artifact model config sort partition shard primary foreign routing lookup hash index "
    "group object project idempotency concurrency public gpg input output prompt text",
)
_NUMBER = r"-?\d{1,6}(?:\.\d+)?"
_END_OF_VALUE = r"(?![^\s'\",;&)}\]\\])"
# Names that say that their value is a secret.
_SURE = "(?:{})(?:[-_]?\\d+)?".format(
    "|".join(
        [
            rf"{_TOKEN}(?![\s=:'\"]+{_NUMBER}{_END_OF_VALUE})",
            r"(?:api|access|auth|bearer|hf)[-_]?tokens",
            r"secrets?|passw(?:or)?ds?|passphrase|(?-i:_PASS)|(?<=[\w;-])(?<!old)pwd",
            r"(?:api|access|secret|private|account|auth|license|master|signing|encryption|subscription)"
            r"[-_]?keys?(?:[-_]?id)?",
            rf"authorization|cookies?|accesssignature|{_unless_after('credentials?', 'allow')}",
        ]
    )
)
# Names that ordinary text has too. Within a log or the environment, their value must also look random.
_LOOSE = rf"(?<![a-z0-9])(?:{_KEY}|auth|pat|creds)(?:[-_]?\d+)?"
_RANDOM = r"(?:(?=[a-z]{0,30}\d{1,30}[a-z]{1,30}\d)[a-z0-9]{16}|[a-z0-9]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3})"
_SWITCH = r"(?:true|false|yes|no|on|off|none|null|auto|0|1)"
_SCHEME = r"(?:(?:Basic|Bearer|Token|Digest|Negotiate|Api-?Key)(?: +|%20))?"
_QUOTE = r"(?:\\?['\"])?"
_VALUE = (
    rf"{_QUOTE}{_SCHEME}(?!{_SWITCH}{_END_OF_VALUE}|--|<|\$\{{)"
    r"""((?<=")[^"\\\n]+|(?<=')[^'\\\n]+|[^\s'",;&\\{\[][^\s'",;&\\]*)"""
)

_SURE_NAME = re.compile(rf"{_SURE}$|(?:^|[-_.])secret[-_]", re.IGNORECASE)
SECRET_NAME = re.compile(rf"{_SURE_NAME.pattern}|{_LOOSE}$", re.IGNORECASE)
# In each, the last group is the secret.
SHAPES = {
    # Digits before a slash are a port, as in http://host:8000/model@main, unless a host and port follow the @.
    "a password in a URL": re.compile(
        r"://[^\s/:\['\"]*:(?!\d{1,5}[/,;?][^\s@]{0,500}@(?![\w.-]+:\d))([^\s'\"]{1,500})(?=@)"
    ),
    "a proxy's password": re.compile(
        r"(?<![^\s='\"])[\w.-]{1,80}:(?!//)([^\s'\"]{1,500})(?=@[\w.-]+:\d{2,5}(?!\w))",
    ),
    "a token in a URL": re.compile(
        r"(?:https?://(?=[\w%-]{16,}@)|https://hooks\.slack\.com/services/"
        rf"|[?&][\w-]{{0,40}}?(?:{_SURE}|{_KEY}|sig|signature)=)([\w%+/=.~-]+)",
        re.IGNORECASE,
    ),
    "a secret flag": re.compile(rf"--[\w.-]{{0,80}}?{_SURE}(?:=|['\"]?, *| +){_VALUE}", re.IGNORECASE),
    "a bearer token": re.compile(r"\b(?:Bearer(?: +|%20)|Basic(?: +|%20)(?=[a-zA-Z]*[\d=]))([\w+/=.~-]{8,})"),
    "an access token": re.compile(
        r"(?<![\w-])((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-(?:[a-z]+\d*-){0,2}[A-Za-z0-9_]{20}[\w-]*"
        r"|A[KS]IA[A-Z0-9]{16}|(?:github_pat_|glpat-|xox[abp]-|nvapi-|AIza)[\w-]{20,}|eyJ[\w-]{8,}\.eyJ[\w.-]{8,})"
    ),
    "a private key": re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[\w+/=\r\n]|\\n)+)"),
    # NAME=value, a header, or a field of JSON or of a connection string. "Unexpected token: x" is prose.
    "a secret field": re.compile(rf"{_SURE}{_QUOTE}(?: ?= ?|(?<! token): ?){_VALUE}", re.IGNORECASE),
    "a random key": re.compile(
        rf"(?:{_LOOSE}|otlp_\w{{0,10}}headers){_QUOTE}[=:] ?{_QUOTE}([\w=,-]{{0,80}}?{_RANDOM}[\w+/=.~-]*)",
        re.IGNORECASE,
    ),
}
ANY_SHAPE = re.compile(
    "|".join(f"(?{'i' if shape.flags & re.IGNORECASE else ''}:{shape.pattern})" for shape in SHAPES.values())
)


def _is_ordinary(name: str, value: str) -> bool:
    """Nothing, switches, a count of tokens, or the path of a key's file."""
    plain = f"(?:{_SWITCH}|{_NUMBER})" if name.lower().endswith(("token", "key")) else _SWITCH
    if not value or re.fullmatch(f"{plain}(?:,{plain})*", value, re.IGNORECASE):
        return True
    if re.fullmatch(r"[\w./~-]+\.(?:json|pem|key|txt)", value):
        return True
    return value.startswith("/") and value.isprintable() and os.access(value, os.F_OK)


def _kind_of_secret(name: str, value: str) -> str | None:
    if _is_ordinary(name, value.strip(" '\"")):
        return None
    if SECRET_NAME.search(name):
        return "a secret"
    return next((kind for kind, shape in SHAPES.items() if shape.search(f"{name}={value}")), None)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable or flag is named like a secret, or holds one."""
    return _kind_of_secret(name, value) is not None


@cache
def _secrets_in(name: str, value: str) -> tuple[str, ...]:
    """The parts of an exported variable that must not show up anywhere."""
    value = value.strip()
    if not is_secret(name, value):
        return ()
    secrets = [match[1] for shape in SHAPES.values() for match in shape.finditer(f"{name}={value}")]
    if _SURE_NAME.search(name) or (SECRET_NAME.search(name) and re.search(_RANDOM, value, re.IGNORECASE)):
        secrets += [value, *map(str.strip, value.split(","))]
    return tuple(secret for secret in secrets if len(secret) >= MIN_CHARS)


def _from_environment() -> dict[str, str]:
    """Each secret, the longest first, and the variable that holds it."""
    names = {secret: name for name, value in os.environ.items() for secret in _secrets_in(name, value)}
    return {secret: names[secret] for secret in sorted(names, key=len, reverse=True)}


def _texts(value: object, where: str, name: str = "") -> Iterator[tuple[str, str, str]]:
    """Each text, with its whole place and the key that it stands under."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            inside = f"{where}{key}" if not where or where.endswith(" ") else f"{where}.{key}"
            yield from _texts(inner, inside, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, where, name)
    elif isinstance(value, str):
        yield where, name, value


def stored_secret(what: str) -> UsageError:
    return UsageError(f"{what} would be stored with the run. Export it instead: the engine inherits it")


def refuse_secrets(value: object, where: str = "") -> None:
    """For text, or lists and mappings of it, that is going to be stored. The message never holds the secret."""
    exported = _from_environment()
    for place, name, text in _texts(value, where):
        variables = [variable for variable in re.findall(r"oc\.env:\s*(\w+)", text) if _SURE_NAME.search(variable)]
        variables += [variable for secret, variable in exported.items() if secret in text]
        if variables:
            raise stored_secret(f"{place} holds the value of {variables[0]}, which")
        if kind := _kind_of_secret(name, text):
            raise stored_secret(f"{place} holds {kind}, which")


def blank(text: str) -> str:
    """A log or a message, without the environment's secrets and whatever has the shape of one."""
    for secret in _from_environment():
        text = text.replace(secret, BLANK)
    for shape in SHAPES.values():
        text = shape.sub(lambda match: match[0].removesuffix(match[1]) + BLANK, text)
    return text
