"""Writes index.html: one file that needs no network."""

import re
from dataclasses import dataclass

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import tracer_comparison
from harness.analysis.totals import KEPT_DIFFERENCES, short_name
from harness.core.cell import AUTO, NONE
from harness.core.evidence import Geometry, GroupGeometry
from harness.report import cells, next_step, overview, tracer
from harness.report.axes import PREFILL, CellName, cell_names
from harness.report.groups import cell_groups, heat_map, speed_ranking
from harness.report.plots import plots_of, plotted_cells
from harness.report.policies import policy_tables
from harness.report.templating import templates_of
from harness.util.text import one_line, printable
from harness.verdict.sentences import reference_name

MAX_PAGE_BYTES = 9_500_000
MAX_PLOTTED_GROUPS = 12
WORD = re.compile(r"\s*(?:[A-Za-z0-9]+|\S)|\s+")


@dataclass(frozen=True)
class Excerpts:
    """Says how much text each cell shows."""

    troubled_flips: int
    sound_flips: int
    answer_chars: int
    log_chars: int
    sound_details: bool = False  # The tracer's conditions, and its map where nothing is wrong.


LONGEST_FIRST = (
    Excerpts(KEPT_DIFFERENCES, 3, 600, 4000, sound_details=True),
    Excerpts(4, 1, 400, 2000),
    Excerpts(1, 0, 160, 600),
)


def index_html(run: JudgedRun) -> str:
    """Renders the page with the longest excerpts that keep it within its size limit."""
    names = cell_names(run)
    groups = cell_groups(run, names)
    environment = templates_of("harness.report")
    environment.filters.update(short_name=short_name, reference_name=reference_name, of_bound=tracer.error_in_words)
    environment.globals.update(
        run=run,
        names=names,
        groups=groups,
        plots=[plots_of(group, names, run.rules) for group in groups[:MAX_PLOTTED_GROUPS]],
        policy_tables=policy_tables(groups, names),
        cells=cells,
        commands=next_step,
        overview=overview,
        tracers=tracer,
    )
    for function in (filter_keys, heat_map, parting, plotted_cells, settings_of, speed_ranking, tracer_comparison):
        environment.globals[function.__name__] = function
    template = environment.get_template("index.html")
    for excerpts in LONGEST_FIRST:
        page = printable(template.render(excerpts=excerpts))
        if len(page.encode()) <= MAX_PAGE_BYTES:
            break
    return page


def parting(text: str, other: str) -> tuple[str, str, str]:
    """Splits an answer into what it shares with another, its first different word, and the rest."""
    words = WORD.findall(text)
    others = WORD.findall(other)
    at = 0
    while at < len(words) and words[at : at + 1] == others[at : at + 1]:
        at += 1
    return "".join(words[:at]), "".join(words[at : at + 1]), "".join(words[at + 1 :])


def filter_keys(cell: JudgedCell, name: CellName) -> dict[str, str]:
    """Returns what the page's filter holds `key=value` against."""
    keys = name.axes | {"status": cells.shown_status(cell), "id": cell.id}
    return {key: one_line(value, 600) for key, value in keys.items()}


def settings_of(cell: JudgedCell, name: CellName) -> list[tuple[str, str, str | None]]:
    """Lists each setting with what the cell asked for, and what the engine really used."""
    geometry = cells.geometry_of(cell)
    used = _used_settings(geometry)
    if prefill := next((worker for worker in geometry.workers if worker.role == "prefill"), None):
        for key, value in _used_settings(prefill).items():
            if value != used.get(key) or PREFILL + key in name.axes:
                used[PREFILL + key] = value
    for proof in cell.proofs:
        used[proof.name] = ": ".join(filter(None, (used.get(proof.name), proof.detail)))
    chosen = [key for key, value in name.axes.items() if value not in (AUTO, NONE)]
    hidden = ("hardware", "chunk_size" if cell.cell.chunk_size == AUTO else "chunk_tokens")
    settings = []
    for key in dict.fromkeys([*used, *chosen]):
        if key not in hidden:
            settings.append((key, name.axes.get(key, ""), used.get(key)))
    return settings


def _used_settings(geometry: Geometry) -> dict[str, str]:
    attention = geometry.attention or GroupGeometry(kind="", layers=0)
    used = {
        "backend": attention.backend,
        "decode kernel": attention.decode_kernel,
        "block_size": attention.block_tokens,
        "kernel block size": attention.kernel_block_tokens,
        "block size in the kernel's metadata": attention.metadata_block_tokens,
        "window": geometry.window_tokens,
        "max_model_len": geometry.max_model_tokens,
        **geometry.features,
        "captured batch sizes": ", ".join(map(str, geometry.graph_sizes)) or None,
        "vLLM": geometry.vllm_version,
        "torch": geometry.torch_version,
        "model revision": geometry.model_revision,
    }
    same_name = ("block_policy", "padding", "layout", "allocator", "dtype", "kv_cache_dtype")
    for key in (*same_name, "tp", "pp", "dcp", "chunk_tokens", "blocks"):
        used[key] = getattr(geometry, key)
    if len(geometry.groups) == 1 and geometry.blocks and attention.block_tokens:
        used["pool_tokens"] = geometry.blocks * attention.block_tokens
    return {key: str(value) for key, value in used.items() if value is not None}
