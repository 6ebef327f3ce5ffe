"""Whether an answer of the length asked for fits into the engines' context."""

from harness.config.baselines import BaselineGroup
from harness.core.serve_command import flag_value, settings_of
from harness.core.settings import TRACER
from harness.engine.command import serve_command
from harness.util.errors import UsageError


def check_answer_length(group: BaselineGroup, max_tokens: int | None, source: str = "") -> None:
    """`source` says where the number comes from, unless the user gave it."""
    if max_tokens is None or group.baseline.cell.dataset == TRACER:
        return
    for cell in (group.baseline.cell, group.floor, *(member.cell for member in group.members)):
        limit = flag_value(settings_of(serve_command(cell)), "--max-model-len") or ""
        if limit.isdecimal() and max_tokens >= int(limit):
            raise UsageError(
                f"accuracy.max_tokens={max_tokens}{source} leaves no room for a prompt within "
                f"engine.max_model_len={limit}. Lower the first, or raise the second"
            )
