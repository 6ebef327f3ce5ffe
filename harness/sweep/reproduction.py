"""The sweep that runs one fault beside its fix."""

from collections.abc import Sequence

from harness.errors import UsageError
from harness.faults import FAULTS
from harness.sweep.overrides import expand

ONE_CELL = ("backend=auto", "block_size=auto", "padding=none")


def trigger_overrides(name: str, platform: str) -> list[str]:
    """One cell in which this fault's trigger can occur."""
    kind = FAULTS[name]
    return [*ONE_CELL, *(kind.gpu if platform == "gpu" else kind.cpu)]


def reproduction_overrides(name: str, given: Sequence[str]) -> list[str]:
    """An experiment brings its own cell. Later overrides win, so the user's come last."""
    keys = [line.lstrip("+~").partition("=")[0] for line in given]
    if "fault" in keys:
        raise UsageError("reproduce sets fault= itself")
    own = [f"name=reproduce-{name}", *trigger_overrides(name, expand(given).config.device_kind), "timing=none"]
    return [*([] if "experiment" in keys else own), "early_stop=false", *given, f"fault={name},none"]
