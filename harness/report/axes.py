"""Names cells by the settings that tell them apart, and finds those that failing cells share."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, combinations

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.cell import AUTO, FEATURES, NONE, Cell
from harness.core.evidence import Geometry
from harness.util.text import clip_start, one_line, printable, shell

Axes = dict[str, str]

PREFILL = "prefill."
MAX_TERMS = 3
MAX_AXES_IN_FULL = 4
HALF_NAME_CHARS = 80
# Any other axis is unset when it is `auto`.
UNSET = {"padding": NONE, "window_layers": "all", "tp": "1", "pp": "1", "dcp": "1"}
DEPLOYMENT_AXES = ("tp", "pp", "dcp", "kv_cache_dtype", *FEATURES)
DERIVED_AXES = ("extensions", "layers")
IN_TITLES = ("model", "dataset", "dtype", "hardware")
NOT_IN_LABELS = (*IN_TITLES, "platform", "fault")  # A fault has its own mark.


@dataclass(frozen=True)
class CellName:
    """Tells a cell from the others of its run. What all of them share is left empty."""

    label: str
    axes: Axes
    context: str  # What tells its group and its build from the others.
    hardware: str
    build: str

    @property
    def short(self) -> str:
        """Cuts a long label in the middle, because paths and flags differ at their ends."""
        label = one_line(self.label, 10_000)
        return label[:HALF_NAME_CHARS] + clip_start(label[HALF_NAME_CHARS:], HALF_NAME_CHARS)


Names = dict[str, CellName]  # By cell id.


def axes_of(cell: Cell) -> Axes:
    """Returns a cell's settings as text, with those in which its prefill server differs."""
    values = vars(cell) | cell.features
    del values["flags"], values["prefill"]
    values["args"] = shell(cell.args)
    values["env"] = shell(f"{name}={value}" for name, value in sorted(cell.env.items()))
    values["extensions"] = ", ".join(extension.name for extension in cell.extensions)
    axes = {}
    for name, value in values.items():
        axes[name] = AUTO if value is None else printable(str(value)) or NONE
    if cell.prefill:
        for name, value in axes_of(cell.prefill).items():
            if value != axes.get(name) and name not in DERIVED_AXES:
                axes[PREFILL + name] = value
    return axes


def aligned_axes(cells: Sequence[Cell]) -> list[Axes]:
    """Returns each cell's axes, with the flags and prefill keys that only other cells set."""
    table = [axes_of(cell) for cell in cells]
    names = dict.fromkeys(chain(*table))
    for cell, axes in zip(cells, table, strict=True):
        for name in names:
            implied = AUTO
            if name.startswith(PREFILL) and cell.kv_connector != AUTO:
                implied = axes.get(name.removeprefix(PREFILL), AUTO)
            axes.setdefault(name, implied)
    return table


def varying(table: Sequence[Axes]) -> list[str]:
    """Lists the axes whose values differ among these aligned cells."""
    names = []
    for name in next(iter(table), ()):
        if name not in DERIVED_AXES and len({axes[name] for axes in table}) > 1:
            names.append(name)
    return names


def is_set(axes: Axes, name: str) -> bool:
    return axes[name] != UNSET.get(name, AUTO)


def label_of(axes: Axes, names: Sequence[str]) -> str:
    """Writes a label such as `paged block_size=128`. Among many axes it omits the unset ones."""
    names = [name for name in dict.fromkeys(names) if name not in NOT_IN_LABELS]
    words: list[str] = []
    for name in names:
        if name == "backend" and is_set(axes, name):
            words.insert(0, axes[name])
        elif is_set(axes, name) or len(names) <= MAX_AXES_IN_FULL:
            words.append(f"{name}={axes[name]}")
    return " ".join(words)


def group_key(cell: JudgedCell) -> object:
    """Returns what the cells of one table share: a baseline, or else a model and dtype."""
    if cell.checks.evaluation:
        return cell.baseline_id or cell.id
    return cell.cell.model, cell.cell.dtype


def cell_names(run: JudgedRun) -> Names:
    """Labels each cell by what varies in its group, and by what sets its baseline apart."""
    table = aligned_axes([cell.cell for cell in run.cells])
    baselines = {}
    swept = defaultdict(list)
    for cell, axes in zip(run.cells, table, strict=True):
        axes["hardware"] = cell.hardware or run.hardware
        if cell.is_baseline:
            baselines[group_key(cell)] = [axes]
        elif not cell.canary:
            swept[group_key(cell)].append(axes)
    among_baselines = varying([axes for (axes,) in baselines.values()])
    # A lone cell is named by how it differs from its baseline.
    varied = {key: varying(own) or varying(own + baselines.get(key, [])) for key, own in swept.items()}
    in_context = [name for name in varying(table) if name in IN_TITLES]
    builds = _builds(run.cells)

    names = {}
    for cell, axes in zip(run.cells, table, strict=True):
        of_baseline = among_baselines if cell.checks.evaluation else []
        if cell.canary:
            label = "canary"
        elif cell.is_baseline:
            label = f"baseline {label_of(axes, of_baseline)}".rstrip()
        else:
            label = label_of(axes, [*varied[group_key(cell)], *of_baseline]) or label_of(axes, ["backend"])
        build = builds.get(cell.id, "")
        if build:
            axes["python"] += f" ({build})"
        context = " · ".join(filter(None, [*(axes[name] for name in in_context if is_set(axes, name)), build]))
        hardware = axes["hardware"] if "hardware" in in_context else ""
        names[cell.id] = CellName(label, axes, context, hardware, build)
    return names


def _builds(cells: Sequence[JudgedCell]) -> dict[str, str]:
    """Names each cell's vLLM, if the run has several.

    An engine that never reported its version had that of another from the same interpreter.
    """

    def source(cell: JudgedCell) -> tuple[str | None, ...]:
        return cell.cell.python, cell.cell.env.get("PYTHONPATH"), cell.hardware

    reported = {}
    by_source = {}
    for cell in cells:
        if version := (cell.result.evidence.geometry or Geometry()).vllm_version:
            reported[cell.id] = by_source[source(cell)] = version
    if len({cell.cell.python for cell in cells}) < 2 and len(set(reported.values())) < 2:
        return {}
    builds = {}
    for cell in cells:
        version = reported.get(cell.id) or by_source.get(source(cell), "unknown")
        builds[cell.id] = f"vLLM {one_line(version, 60)}"
    return builds


def separating(failing: Sequence[Axes], passing: Sequence[Axes]) -> list[str]:
    """Finds a few conditions that no passing cell meets and that cover every failing one."""
    if not failing or not passing:
        return []
    names = varying([*failing, *passing])
    values = {name: dict.fromkeys(cell[name] for cell in failing) for name in names}

    def is_like_a_failing_cell(cell: Axes, subset: tuple[str, ...]) -> bool:
        return all(cell[name] in values[name] for name in subset)

    subsets: list[tuple[str, ...]] = []
    for terms in range(1, MAX_TERMS + 1):
        subsets += combinations(names, terms)
    for subset in subsets:
        if not any(is_like_a_failing_cell(cell, subset) for cell in passing):
            return [" and ".join(f"{name}={','.join(values[name])}" for name in subset)]
    return _several_causes(failing, passing, subsets)


def _several_causes(failing: Sequence[Axes], passing: Sequence[Axes], subsets: list[tuple[str, ...]]) -> list[str]:
    """Takes the condition that explains the most failing cells, until none is left."""

    def conditions(cell: Axes) -> list[tuple[str, ...]]:
        return [tuple(f"{name}={cell[name]}" for name in subset) for subset in subsets]

    healthy = set().union(*map(conditions, passing))
    unexplained = []
    for cell in failing:
        unexplained.append([each for each in conditions(cell) if each not in healthy])
    causes: list[str] = []
    while unexplained and all(unexplained) and len(causes) < MAX_TERMS:
        votes = Counter(chain(*unexplained))
        best = max(votes, key=lambda condition: (votes[condition], -len(condition)))
        causes.append(" and ".join(best))
        unexplained = [candidates for candidates in unexplained if best not in candidates]
    return [] if unexplained else causes
