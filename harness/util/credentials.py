"""Finds tokens, keys and passwords, which are refused in configuration and blanked in logs and messages.

Evidence is never searched: a model's answer that happens to hold such text is a result.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from harness.util.errors import UsageError

BLANK = "***"
MIN_CHARS = 8

# A name with one of these endings says that its value is a secret.
TELLING_NAME = re.compile(
    r"(token|secrets?|passw(or)?ds?|passphrase|(?-i:_PASS)|(?<!old)(?<!^)pwd|authorization|cookies?|credentials?"
    r"|(api|access|secret|private|account|auth|license|master|signing|encryption|subscription|against|floor)"
    r"[-_]?keys?([-_]?id)?|(api|access|auth|bearer|hf)[-_]?tokens|accesssignature|otlp_\w*headers)([-_]?\d+)?$"
    r"|(^|[-_.])secret[-_]",
    re.IGNORECASE,
)
# Such a name is refused in configuration, but what it holds in the environment may be any text.
LIKELY_NAME = re.compile(r"(^|[-_.])(keys?|auth|pat|creds)([-_]?\d+)?$", re.IGNORECASE)
ORDINARY_NAME = re.compile(
    r"(^|[-_.])((bos|eos|pad|unk|sep|cls|mask|stop|start|end|first|last|next|new|max|per|special|image|video|audio"
    r"|think)[-_]token|(cache|build|step|job|run|artifact|model|config|sort|partition|shard|index|hash|public|gpg"
    r"|input|output|prompt|text)[-_]keys?|allow[-_]credentials)$",
    re.IGNORECASE,
)
ORDINARY_VALUE = re.compile(r"|true|false|yes|no|on|off|none|null|auto|0|1|<.*>|\$\{.*|[\w./~-]+\.(json|pem|key|txt)")

# A name and its value, as in a variable, a URL's query, JSON, a flag or an HTTP header. Prose has none of these forms.
FIELD = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:=|\\?['"]: ?|(?<=authorization): ?)"""
    r"""|(?<![\w.-])(?P<header>[a-z]{1,20}(?:-[a-z]{1,20}){1,5}): ?"""
    r"""|(?<![\w.-])(?P<flag>--[\w.-]{1,80})(?:['"]?, *| +)(?!['"]?--)""",
    re.IGNORECASE,
)
FIELD_VALUE = re.compile(
    r"""(?:\\?['"])?(?:(?:Basic|Bearer|Token)(?: +|%20))?"""
    r"""((?<=")[^"\\\n]+|(?<=')[^'\\\n]+|[^\s'",;&\\{\[}\]]+)"""
)
# In each of these, the group is the secret.
SHAPES = {
    # Digits before a slash are a port, as in http://host:8000/model@main, unless a host and port follow the @.
    "a password in a URL": re.compile(
        r"://[^\s/:\['\"]*:(?!\d{1,5}[/,;?][^\s@]{0,500}@(?![\w.-]+:\d))([^\s'\"]{1,500})(?=@)"
    ),
    "a proxy's password": re.compile(r"(?<![^\s='\"])[\w.-]{1,80}:(?!//)([^\s'\"]{1,500})(?=@[\w.-]+:\d{2,5}(?!\w))"),
    "a token in a URL": re.compile(
        r"(?:https?://(?=[\w%-]{16,}@)|https://hooks\.slack\.com/services/|[?&][\w-]{0,40}?(?:key|sig|signature)=)"
        r"([\w%+/=.~-]+)",
        re.IGNORECASE,
    ),
    "a bearer token": re.compile(r"\bBearer(?: +|%20)(?![a-z]+(?![\w-]))([\w+/=.~-]{8,})"),
    "an access token": re.compile(
        r"(?<![\w-])((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-(?:[a-z]+\d*-){0,2}[A-Za-z0-9_]{20}[\w-]*"
        r"|A[KS]IA[A-Z0-9]{16}|(?:github_pat_|glpat-|xox[abp]-|nvapi-|AIza)[\w-]{20,}|eyJ[\w-]{8,}\.eyJ[\w.-]{8,})"
    ),
    "a private key": re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[\w+/=\r\n]|\\n)+)"),
}


def _is_telling(name: str) -> bool:
    return bool(TELLING_NAME.search(name)) and not ORDINARY_NAME.search(name)


def is_secret_name(name: str) -> bool:
    return bool(TELLING_NAME.search(name) or LIKELY_NAME.search(name)) and not ORDINARY_NAME.search(name)


def _is_ordinary(name: str, value: str) -> bool:
    """Recognises switches, a placeholder, a token's number, and the path of a key's file."""
    value = value.strip(" '\"")
    if all(ORDINARY_VALUE.fullmatch(part) for part in value.lower().split(",")):
        return True
    if name.lower().endswith(("token", "key")) and re.fullmatch(r"[\d.,-]{1,7}", value):
        return True
    return value.startswith("/") and value.isprintable() and os.access(value, os.F_OK)


def _found_in(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yields the kind of each secret in a text, and a match whose group 1 is that secret."""
    for kind, shape in SHAPES.items():
        for match in shape.finditer(text):
            yield kind, match
    for field in FIELD.finditer(text):
        name = field["name"] or field["header"] or field["flag"]
        is_named = is_secret_name(name) if name.isupper() else _is_telling(f"_{name}")
        value = FIELD_VALUE.match(text, field.end())
        if is_named and value and not _is_ordinary(name, value[1]):
            yield "a secret field", value


def _kind_of_secret(name: str, value: str) -> str | None:
    if is_secret_name(name) and not _is_ordinary(name, value):
        return "a secret"
    return next((kind for kind, _ in _found_in(value)), None)


def is_secret(name: str, value: str) -> bool:
    """Says whether a variable or flag is named like a secret, or holds one."""
    return _kind_of_secret(name, value) is not None


@cache
def _secrets_in(name: str, value: str) -> tuple[str, ...]:
    """Returns the parts of an exported variable that must not show up anywhere."""
    secrets = [match[1] for _, match in _found_in(value)]
    if _is_telling(name) and not _is_ordinary(name, value):
        secrets += [value, *value.split(",")]
    return tuple(secret.strip() for secret in secrets if len(secret.strip()) >= MIN_CHARS)


def _from_environment() -> dict[str, str]:
    """Maps each exported secret to its variable, the longest first."""
    names = {}
    for name, value in os.environ.items():
        for secret in _secrets_in(name, value):
            names[secret] = name
    return {secret: names[secret] for secret in sorted(names, key=len, reverse=True)}


def _texts(value: object, where: str, name: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields each text in nested lists and mappings, with its whole place and the key that it stands under."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            inside = f"{where}{key}" if not where or where.endswith(" ") else f"{where}.{key}"
            yield from _texts(inner, inside, str(key))
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _texts(inner, where, name)
    elif isinstance(value, str):
        yield where, name, value


def refuse_secrets(value: object, where: str = "") -> None:
    """Refuses text that is going to be stored, or lists and mappings of it. The message never holds the secret."""
    exported = _from_environment()
    for place, name, text in _texts(value, where):
        variables = list(filter(_is_telling, re.findall(r"oc\.env:\s*(\w+)", text)))
        variables += [variable for secret, variable in exported.items() if secret in text]
        kind = f"the value of {variables[0]}" if variables else _kind_of_secret(name, text)
        if kind:
            advice = "Export it instead: the engine inherits it"
            raise UsageError(f"{place} holds {kind}, which would be stored with the run. {advice}")


def blank(text: str) -> str:
    """Replaces the environment's secrets in a log or a message, and whatever has the form of one."""
    for secret in _from_environment():
        text = text.replace(secret, BLANK)
    pieces = []
    position = 0
    for start, end in sorted(match.span(1) for _, match in _found_in(text)):
        if start >= position:
            pieces += [text[position:start], BLANK]
        position = max(position, end)
    return "".join(pieces) + text[position:]
