"""The sweep that runs one fault beside its fix."""

from collections.abc import Sequence

from harness.config.grid import ONE_CELL, expand, trigger_overrides
from harness.util.errors import UsageError

__all__ = ["ONE_CELL", "reproduction_overrides", "trigger_overrides"]


def reproduction_overrides(name: str, given: Sequence[str]) -> list[str]:
    """An experiment brings its own cell. Later overrides win, so the user's come last."""
    keys = [line.lstrip("+~").partition("=")[0] for line in given]
    if "fault" in keys:
        raise UsageError("reproduce sets fault= itself")
    own = [f"name=reproduce-{name}", *trigger_overrides(name, expand(given).config.device_kind), "timing=none"]
    return [*([] if "experiment" in keys else own), "early_stop=false", "canary=none", *given, f"fault={name},none"]
