"""The datasets, runs and lists that a config names, checked before anything slow is imported."""

from collections.abc import Sequence
from pathlib import Path

from harness.analysis.twins import AXES, KV_AXES
from harness.config.answer_length import check_answer_length
from harness.config.baselines import BaselineGroup
from harness.config.schema import SweepConfig
from harness.config.vllm_gates.as_sweep import gate_of
from harness.core.cell import AUTO, Cell
from harness.core.settings import BUILTIN, GSM8K, TRACER
from harness.evals.tasks import check_dataset, check_protocol
from harness.util.errors import UsageError


def _axes(cell: Cell, dataset: str) -> tuple[object, ...]:
    return (*(getattr(cell, axis) for axis in AXES + KV_AXES if axis != "dataset"), Path(dataset).name.lower())


def _check_earlier_run(key: str, config: SweepConfig, groups: Sequence[BaselineGroup]) -> None:
    """The run under `against` or `anchor` has to hold a twin of some cell."""
    from harness.store.run import RunFolder

    folder = Path(getattr(config, key)).expanduser()
    if folder.resolve() == Path(config.runs_dir, config.name).expanduser().resolve():
        raise UsageError(f"{key}={folder} is this run's own folder; give the new run another name=")
    stored = {_axes(entry.cell, entry.cell.dataset) for entry in RunFolder(folder).manifest().entries}
    auto_datasets = [GSM8K] if config.gsm8k_dir else [GSM8K, BUILTIN]
    for group in groups:
        for member in (group.baseline, *group.members):
            datasets = auto_datasets if member.cell.dataset == AUTO else [member.cell.dataset]
            if any(_axes(member.cell, dataset) in stored for dataset in datasets):
                return
    raise UsageError(f"{key}={folder} has no healthy cell with the axes of any cell of this grid")


def check_named_inputs(config: SweepConfig, families: Sequence[BaselineGroup]) -> None:
    for key in ("runs_dir", "reports_dir"):
        folder = Path(getattr(config, key), config.name).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir():
            raise UsageError(f"{key}={getattr(config, key)}: {nearest} is a file")
    gate_of(config)
    for key in ("against", "anchor"):
        if getattr(config, key):
            _check_earlier_run(key, config, families)
    gsm8k_dir = Path(config.gsm8k_dir).expanduser() if config.gsm8k_dir else None
    for dataset in dict.fromkeys(group.baseline.cell.dataset for group in families):
        if dataset != TRACER:
            check_dataset(dataset, gsm8k_dir, config.accuracy.shots)
            check_protocol(dataset, config.accuracy)
    for group in families:
        check_answer_length(group, config.accuracy.max_tokens)
