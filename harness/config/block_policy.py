"""The `block_policy` axis."""

import re
from collections.abc import Mapping
from typing import Any

from harness.core.cell import AUTO
from harness.kv.planner import POLICIES, parse_lengths
from harness.plugin.settings import LENGTHS
from harness.util.errors import UsageError, choose


def resolve(name: str, block_size: Any, env: Mapping[str, str]) -> tuple[str, Any]:
    """The policy and its block size. `manual-96` names both, so that one axis can list sizes beside policies."""
    block_size = None if str(block_size).lower() == AUTO else block_size
    if sized := re.fullmatch(r"manual-([0-9]{1,9})", name, re.IGNORECASE):
        if block_size not in (None, int(sized[1])):
            raise UsageError(f"block_policy={name} contradicts block_size={block_size}; set block_size=auto")
        name, block_size = "manual", int(sized[1])
    policy = choose("block_policy", name, POLICIES)
    if policy == "manual" and block_size is None:
        raise UsageError("block_policy=manual needs a block_size; block_policy=manual-96 gives both")
    if env.get(LENGTHS):
        try:
            parse_lengths(env[LENGTHS])
        except ValueError as error:
            raise UsageError(f"{LENGTHS}: {error}") from error
    return policy, block_size
