"""Which nights can be compared question by question. Stored nights hold these digests, so their recipe is fixed."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from harness.config.baselines import BaselineGroup
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO
from harness.core.settings import AccuracySettings
from harness.util.errors import UsageError
from harness.util.files import digest

BASELINE_KEYS = ("model", "platform", "dataset", "dtype", "kv_cache_dtype", "tp", "window", "window_layers")
ACCURACY_KEYS = ("shots", "shared_shots", "seed", "min_tokens", "max_tokens", "concurrency", "logprob_questions")
PROBE_KEYS = ("enabled", "copy_tokens", "max_tour_tokens")


def _values(settings: Any, always: Sequence[str]) -> dict[str, object]:
    """Any other setting counts only where it is not at its default, so that adding one ends no series."""
    defaults = asdict(type(settings)())
    return {key: value for key, value in asdict(settings).items() if key in always or value != defaults[key]}


def series_of(config: SweepConfig, groups: Sequence[BaselineGroup], hardware: str) -> tuple[str, ...]:
    """A digest for each baseline."""
    baselines = [group.baseline.cell for group in groups]
    if any(cell.dataset == AUTO for cell in baselines):
        raise UsageError("dataset=auto may ask other questions tomorrow: name the dataset")
    probes = replace(config.probes, enabled=config.probes.enabled is not False)  # Left to a sweep, they are the same.
    accuracy = replace(  # As the one key that these two once were.
        config.accuracy,
        max_tokens=config.accuracy.max_tokens or config.accuracy.default_max_tokens,
        default_max_tokens=AccuracySettings.default_max_tokens,
    )
    conditions = (hardware, config.limit, _values(accuracy, ACCURACY_KEYS), _values(probes, PROBE_KEYS))
    return tuple(digest([conditions, [getattr(cell, key) for key in BASELINE_KEYS]]) for cell in baselines)
