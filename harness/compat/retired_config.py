"""Released names that the product no longer uses."""

import os

from harness.config.keys import CHOICES, TYPES
from harness.util.credentials import BLANK, _from_environment

MIN_UNMISTAKABLE_CHARS = 16
KNOWN_FAILURE_FORM = "each entry has `cell` (keys and their values), `reason` and `link`"


def is_judged_alone(key: str) -> bool:
    return key in CHOICES or key == "block_size" or TYPES.get(key) in (int, int | None)


def blank_unmistakable(content: bytes) -> bytes:
    """Bytes without those secrets of the environment that are too long to occur by chance."""
    for secret in _from_environment():
        if len(secret) >= MIN_UNMISTAKABLE_CHARS and not secret.isdigit():
            content = content.replace(os.fsencode(secret), BLANK.encode())
    return content
