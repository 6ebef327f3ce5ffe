"""Measures the share of a fresh sample of mutants that `verify` catches. `first` runs the sample that was studied."""

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter
from scipy.stats import binomtest

from benchmarks.edits.edit import installed_vllm
from benchmarks.mutation.engine import INCONCLUSIVE, KILLS, PASS, Engine, Healthy
from benchmarks.mutation.mutants import FILES, Mutant, draw, places, statements
from benchmarks.mutation.search import Fate, Fates, Search
from benchmarks.table import Options, Table
from harness.checkout.cells import CELLS, overrides_of
from harness.engine.build import PACKAGE
from harness.engine.launchers import Launchers
from harness.engine.stamps import code_stamp
from harness.util.errors import UsageError, choose
from harness.util.files import digest, write_atomic

SAMPLES = {"first": (300, 1), "fresh": (200, 2)}  # Each has a size and a seed.
# The other cells of `verify --checkout` run hardly any further line of the files. Quick ones come first.
CHOSEN_CELLS = (
    *("policies", "mamba-2", "offloading", "ngram", "chunks", "async", "lora", "eagle-v2", "mamba-2-graphs"),
    *("triton-graphs", "delta-net", "nixl", "rocm", "triton-descriptors", "triton-alibi"),
    *("triton-token-scales", "triton-sinks", "triton-fp8"),
)
HEADER = ("part", *KILLS, "ran", "never ran", "lines that ran")
AIMED_KILLS = 0.95
AIMED_LINES = 0.9
# Maps each survivor to a label and its reason, both model-labelled. Under no setting or device can a `harmless` one
# change an answer, or crash or hang an engine. A `gpu` one can, but only on a GPU. Any other, or a doubt, is `missed`.
LABELS = Path(__file__).with_name("labels.json")
SOURCES = {file: (installed_vllm() / file).read_text() for file in chain(*FILES.values())}
FIRST_LINES = {file: statements(file, source) for file, source in SOURCES.items()}

Label = Literal["harmless", "gpu", "missed"]
Reason = Annotated[str, Field(min_length=1)]
Statements = set[tuple[str, int]]


def samples(folder: Path) -> dict[str, list[Mutant]]:
    """Draws the samples in order, so that none has a place of an earlier one."""
    kept = folder / f"samples-{digest([SOURCES, SAMPLES])[:8]}.json"
    adapter = TypeAdapter(dict[str, list[Mutant]])
    if not kept.exists():
        population: list[list[Mutant]] = []
        for file, source in SOURCES.items():
            population += places(file, source)
        drawn: dict[str, list[Mutant]] = {}
        for name, (size, seed) in SAMPLES.items():
            drawn[name] = draw(population, size, seed, list(chain(*drawn.values())))
        write_atomic(kept, adapter.dump_json(drawn).decode())
    return adapter.validate_json(kept.read_text())


def statements_of(lines: dict[str, list[int]]) -> Statements:
    ran: Statements = set()
    for file, first_lines in FIRST_LINES.items():
        ran.update((file, first_lines[line]) for line in lines[file] if line in first_lines)
    return ran


def _run_cell(name: str, engine: Engine, mutants: Sequence[Mutant], fates: Fates, kept: Path) -> Healthy:
    adapter = TypeAdapter(Healthy)
    if not kept.exists():
        write_atomic(kept, adapter.dump_json(engine.healthy(list(SOURCES))).decode())
    healthy = adapter.validate_json(kept.read_text())
    outcome = healthy.outcome
    print(f"{name}: healthy: {outcome.status} ({sum(outcome.round_seconds):.1f} s) {outcome.reason}", file=sys.stderr)
    if outcome.status != PASS:
        return healthy
    checked = statements_of(healthy.checked)
    ran = checked | statements_of(healthy.before)
    unsettled = []
    for mutant in mutants:
        fate = fates[mutant.name]
        if (mutant.file, mutant.statement) in ran and not fate.killed and name not in fate.survived:
            unsettled.append(mutant)
    at_start = [mutant for mutant in unsettled if (mutant.file, mutant.statement) not in checked]
    Search(name, engine, outcome, fates, at_start).settle(unsettled)
    return healthy


def _outcome(fate: Fate) -> str:
    return fate.killed or ("ran" if fate.survived else "never ran")


def _rate(killed: int, of: int) -> str:
    if not of:
        return "none"
    low, high = binomtest(killed, of).proportion_ci(method="wilson")
    return f"{killed} of {of}, {killed / of:.0%} (95% interval: {low:.0%} to {high:.0%})"


def fill(table: Table, mutants: Sequence[Mutant], fates: dict[str, Fate], ran: Statements) -> None:
    """Adds a row for each part of vLLM, and the figures that need no label."""
    counts: Counter[str] = Counter()
    all_statements = 0
    for part, files in FILES.items():
        outcomes = Counter(_outcome(fates[mutant.name]) for mutant in mutants if mutant.file in files)
        own = sum(len(set(FIRST_LINES[file].values())) for file in files)
        share = sum(file in files for file, _ in ran) / own
        table.rows.append([part, *(outcomes[name] for name in HEADER[1:-1]), f"{share:.0%} of {own:,}"])
        counts += outcomes
        all_statements += own
    inconclusive = 0
    for mutant in mutants:
        fate = fates[mutant.name]
        inconclusive += not fate.killed and INCONCLUSIVE in fate.survived.values()

    figures = table.figures
    figures["Wrong steps; crashes; hangs; leaked blocks"] = "; ".join(str(counts[kill]) for kill in KILLS)
    figures["Survivors that ran; that never ran"] = f"{counts['ran']}; {counts['never ran']}"
    figures["Survivors that made a cell `inconclusive`"] = str(inconclusive)
    figures["Lines that ran"] = f"{len(ran):,} of {all_statements:,}, {len(ran) / all_statements:.0%}"
    if len(ran) < AIMED_LINES * all_statements:
        table.misses.append(f"the aim is {AIMED_LINES:.0%} of the lines")


def add_rates(table: Table, mutants: Sequence[Mutant], fates: dict[str, Fate]) -> None:
    """Adds the shares that were caught. It refuses while any survivor lacks a label."""
    labels = TypeAdapter(dict[str, tuple[Label, Reason]]).validate_json(LABELS.read_text())
    survivors = [mutant.name for mutant in mutants if not fates[mutant.name].killed]
    if unlabelled := [name for name in survivors if name not in labels]:
        table.print()
        for name in sorted(unlabelled):
            print(f"{name} ({_outcome(fates[name])})")
        raise UsageError(f"there is no rate until these {len(unlabelled)} survivors have a label in {LABELS}")
    counts = Counter(labels[name][0] for name in survivors)
    missed_though_run = sum(labels[name][0] != "harmless" for name in survivors if fates[name].survived)
    killed = len(mutants) - len(survivors)
    harmful = len(mutants) - counts["harmless"]
    table.figures = {
        "Caught, of the mutants that can change an answer": _rate(killed, harmful),
        "Likewise, without those that need a GPU": _rate(killed, harmful - counts["gpu"]),
        "Likewise, of those whose line ran": _rate(killed, killed + missed_though_run),
        "Caught, of all mutants": _rate(killed, len(mutants)),
        **table.figures,
    }
    if killed < AIMED_KILLS * harmful:
        table.misses.append(f"the aim is {AIMED_KILLS:.0%} of the mutants that can change an answer")


def measure(options: Options) -> Table:
    sample = choose("sample", options.names[0], SAMPLES) if options.names else "fresh"
    mutants = samples(options.folder)[sample][: options.sample]
    folder = options.folder / digest([code_stamp(PACKAGE), list(options.overrides)])[:8]
    folder.mkdir(exist_ok=True)
    fates = Fates(folder / f"{sample}.json", mutants)
    table = Table("Mutants of vLLM's KV code", HEADER)
    ran: Statements = set()
    with Launchers() as launchers:
        for name in CHOSEN_CELLS:
            with Engine([*overrides_of(CELLS[name]), *options.overrides], launchers, folder / "server.log") as engine:
                healthy = _run_cell(name, engine, mutants, fates, folder / f"healthy-{name}.json")
            if healthy.outcome.status == PASS:
                ran |= statements_of(healthy.before) | statements_of(healthy.checked)
            else:
                table.misses.append(f"the cell {name} does not pass without mutants: {healthy.outcome.reason}")
    fill(table, mutants, fates, ran)
    add_rates(table, mutants, fates)
    table.notes.append(
        f"cosmic-ray's operators make the mutants, at places drawn uniformly from {len(SOURCES)} files, which "
        f"`benchmarks/mutation/mutants.py` lists: {', '.join(FILES)}. Only statements in functions count, without "
        f"asserts, raises, logging and annotations. A mutant goes to those of {len(CHOSEN_CELLS)} cells of "
        "`verify --checkout` that run its line, each time in a new fork of a healthy engine or in a new server. "
        "Survivors of the first seconds run in groups, where one may mask another, and a kill counts only alone. "
        f"The survivors of a first sample of {SAMPLES['first'][0]} were studied, and this one shares no place with it. "
        "Which survivors cannot change an answer is model-labelled, with a reason each in `labels.json`."
    )
    return table
