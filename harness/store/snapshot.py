"""What a cell's own run made of it. A run with `against=` keeps one of each earlier cell, broken or not."""

from dataclasses import dataclass

from harness.core.cell import NONE
from harness.verdict.records import Status


@dataclass(frozen=True)
class Snapshot:
    """`id` names its folder: among the references, where it is stored with a later run.

    It is `broken` if it regressed, crashed or failed requests. `failed_checks` are what raised an alarm: a reference,
    such as `baseline` or `tracer`, or the `probes`.
    """

    id: str
    command: str
    hardware: str
    status: Status
    reason: str
    questions: int
    broken: bool = False
    fault: str = NONE
    reused: bool = False
    traced: bool = False
    failed_checks: tuple[str, ...] = ()
