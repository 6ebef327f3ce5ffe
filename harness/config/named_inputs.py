"""The datasets, runs and lists that a config names, checked before anything slow is imported."""

from collections.abc import Sequence
from pathlib import Path

from harness.analysis.twins import AXES, KV_AXES
from harness.config.baselines import BaselineGroup
from harness.config.known_failures import read_known_failures
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO, Cell
from harness.core.settings import BUILTIN, GSM8K
from harness.measure.tasks import check_dataset
from harness.util.errors import UsageError


def _axes(cell: Cell, dataset: str) -> tuple[object, ...]:
    return (*(getattr(cell, axis) for axis in AXES + KV_AXES if axis != "dataset"), Path(dataset).name.lower())


def _check_run(key: str, place: Path, own: Path, families: Sequence[BaselineGroup], auto: Sequence[str]) -> None:
    """`auto` lists the datasets that `dataset=auto` may turn out to be."""
    from harness.store.run import RunFolder

    if place.resolve() == own.resolve():
        raise UsageError(f"{key}={place} is this run's own folder; give the new run another name=")
    there = {_axes(entry.cell, entry.cell.dataset) for entry in RunFolder(place).manifest().entries}
    cells = (member.cell for family in families for member in (family.baseline, *family.members))
    here = (_axes(cell, name) for cell in cells for name in (auto if cell.dataset == AUTO else [cell.dataset]))
    if there.isdisjoint(here):
        raise UsageError(f"{key}={place} has no healthy cell with the axes of any cell of this grid")


def check_named_inputs(config: SweepConfig, families: Sequence[BaselineGroup]) -> None:
    for key in ("runs_dir", "reports_dir"):
        folder = Path(getattr(config, key), config.name).expanduser().absolute()
        if not (nearest := next(path for path in (folder, *folder.parents) if path.exists())).is_dir():
            raise UsageError(f"{key}={getattr(config, key)}: {nearest} is a file")
    if config.known_failures:
        read_known_failures(Path(config.known_failures).expanduser())
    own = Path(config.runs_dir, config.name).expanduser()
    for key in ("against", "anchor"):
        if place := getattr(config, key):
            _check_run(key, Path(place).expanduser(), own, families, [GSM8K] if config.gsm8k_dir else [GSM8K, BUILTIN])
    data = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    for dataset in dict.fromkeys(family.baseline.cell.dataset for family in families):
        check_dataset(dataset, data, config.accuracy.shots)
