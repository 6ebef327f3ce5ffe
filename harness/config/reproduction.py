"""The sweep that runs one fault beside its fix."""

from collections.abc import Sequence

from harness.config.compose import sweep_config
from harness.config.grid import trigger_overrides
from harness.util.errors import UsageError

__all__ = ["reproduction_overrides", "trigger_overrides"]


def reproduction_overrides(name: str, given: Sequence[str]) -> list[str]:
    """An experiment brings its own cell. Later overrides win, so the user's come last."""
    keys = [line.lstrip("+~").partition("=")[0] for line in given]
    if "fault" in keys:
        raise UsageError("reproduce sets fault= itself")
    platform = sweep_config(given).device_kind
    own_cell = [f"name=reproduce-{name}", *trigger_overrides(name, platform), "timing=none", "probes.enabled=true"]
    if "experiment" in keys:
        own_cell = []
    return [*own_cell, "early_stop=false", "canary=none", *given, f"fault={name},none"]
