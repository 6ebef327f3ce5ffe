"""Evidence that can let go of its long lists, so that a run of any size fits in memory."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

from harness.core.evidence import Evidence


class _ReadAgain:
    """Stands in for a field. Python asks this descriptor only once the instance's own value is deleted."""

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, evidence: Any, _: type) -> Any:
        return self if evidence is None else evidence.readers[self.name]()


class ReleasableEvidence(Evidence):
    """After `release` it reads as before, from the cell's folder."""

    samples: Any = _ReadAgain()
    waves: Any = _ReadAgain()
    timings: Any = _ReadAgain()

    @cached_property
    def failures(self) -> list[str]:
        return super().failures

    def release(self, readers: Mapping[str, Callable[[], tuple[Any, ...]]]) -> None:
        vars(self).update(failures=self.failures, readers=readers)
        for name in readers:
            del vars(self)[name]

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in fields(self))
        return isinstance(other, Evidence) and all(getattr(self, name) == getattr(other, name) for name in names)
