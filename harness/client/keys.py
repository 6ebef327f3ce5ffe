"""Decides which API key goes to which server.

A standalone replay carries this file, so it uses the standard library only.
"""

import os
from typing import Literal
from urllib.parse import urlsplit

Role = Literal["tested", "against", "floor"]

KEY_VARIABLES: dict[Role, str] = {
    "tested": "KVHARNESS_API_KEY",
    "against": "KVHARNESS_AGAINST_KEY",
    "floor": "KVHARNESS_FLOOR_KEY",
}
OPENAI_URL = "https://api.openai.com"
DEFAULT_PORTS = {"http": 80, "https": 443}
THIS_MACHINE = ("127.0.0.1", "localhost", "::1")


def _origin(url: str) -> tuple[str, str | None, int | None] | None:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None


def api_key_for(url: str, role: Role = "tested") -> str | None:
    """Returns the key that the environment names for this server, or None.

    Each role has a variable of its own. OPENAI_API_KEY belongs to the server at OPENAI_BASE_URL,
    as in OpenAI's client. VLLM_API_KEY belongs to a server under test on this machine.
    """
    origin = _origin(url)
    if origin is None:
        return None
    names = [KEY_VARIABLES[role]]
    if origin == _origin(os.getenv("OPENAI_BASE_URL") or OPENAI_URL):
        names.append("OPENAI_API_KEY")
    if role == "tested" and (origin[0] == "unix" or origin[1] in THIS_MACHINE):
        names.append("VLLM_API_KEY")
    for name in names:
        if key := os.getenv(name, "").strip():
            return key
    return None
