"""Says of a whole run what is broken, where, how sure that is, and what was not tested."""

import re
from collections import Counter
from collections.abc import Sequence

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.report import cells as summary
from harness.report.axes import Names, separating
from harness.report.cells import having, trace_of
from harness.util.text import count, points

NAMED_CELLS = 3
TERMS = {
    "cell": "A cell is one engine configuration.",
    "baseline": "A cell's baseline is the engine it is compared with, by default stock vLLM.",
    "tracer": "A tracer is a tiny made-up model with the real one's KV cache, and known logits.",
    "step": "A step is one token whose logits were checked.",
    "bound": "The bound is the largest error that rounding can explain.",
    "divergence": "Divergence is how far logprobs move from the reference's, in nats.",
    "noise floor": "The noise floor is the divergence between two healthy engines.",
    "probe": "A probe is a made-up prompt that exercises one condition of the KV cache.",
    "canary": "A canary is a cell with a fault injected on purpose, which the run must catch.",
    "anchor": "The anchor is a fixed earlier run, kept to catch slow drift.",
}


def terms_of(run: JudgedRun) -> list[str]:
    """Lists the terms that this run's report needs."""
    terms = ["cell"]
    if any(cell.checks.tracer for cell in run.cells):
        terms += ["tracer", "step", "bound"]
    if any(cell.checks.evaluation for cell in run.cells):
        terms += ["baseline", "divergence"]
    return terms + ["canary"] * any(cell.canary for cell in run.cells)


def status_counts(run: JudgedRun) -> dict[str, int]:
    counts = Counter(map(summary.shown_status, run.cells))
    return {status: counts[status] for status in summary.WORST_FIRST}


def tally(run: JudgedRun) -> str:
    return ", ".join(f"{cells} {status}" for status, cells in status_counts(run).items() if cells)


def headline(run: JudgedRun) -> str:
    counts = status_counts(run)
    if run.status == "regression":
        return f"Regression in {count(counts['regression'], 'cell')}"
    if run.status == "pass":
        return f"No regression in {count(counts['pass'], 'measured cell')}"
    if undecided := counts["error"] + counts["inconclusive"]:
        return f"No verdict on {count(undecided, 'cell')}"
    if counts["pass"]:
        return "No verdict: part of what was asked for never ran"
    return "No verdict: no cell that should pass was measured"


def hardware_of(run: JudgedRun) -> str:
    kinds = dict.fromkeys(cell.hardware or run.hardware for cell in run.cells)
    return "; ".join(kinds) or run.hardware


def run_facts(run: JudgedRun) -> list[str]:
    """Lists the run's name, hardware, references and code."""
    facts = [run.name, hardware_of(run)]
    if run.against:
        facts.append(f"against {run.against}")
    if run.anchor:
        facts.append(f"anchor {run.anchor}")
    for cell in run.cells:
        if version := summary.geometry_of(cell).vllm_version:
            facts.append(f"vLLM {version}")
        facts += [f"{name} {commit}" for name, commit in commits_of(cell).items()]
    return list(dict.fromkeys(facts))


def commits_of(cell: JudgedCell) -> dict[str, str]:
    commits = {}
    for source in cell.result.sources:
        if source.commit:
            edits = " with edits" if source.dirty else ""
            commits[f"{source.name or source.role} commit"] = source.commit[:10] + edits
    return commits


def name_cells(cells: Sequence[JudgedCell], names: Names) -> str:
    """Names the first few cells, with their group only where the label needs it, and counts the rest."""
    labels = []
    for cell in cells[:NAMED_CELLS]:
        name = names[cell.id]
        labels.append(name.short)
        if any(other.label == name.label and other.context != name.context for other in names.values()):
            labels[-1] += f" ({name.context})"
        if cell.cell.faulty:
            labels[-1] += f" fault={cell.cell.fault}"
    if len(cells) > NAMED_CELLS:
        labels.append(f"and {len(cells) - NAMED_CELLS} more")
    return "; ".join(labels)


def distinct_failures(run: JudgedRun, *statuses: str) -> list[list[JudgedCell]]:
    """Gathers the cells that made the same mistake, or whose reasons differ only in numbers."""
    alike: dict[object, list[JudgedCell]] = {}
    for cell in having(run.cells, *statuses):
        cause: object = re.sub(r"\d[\d,.]*", "", summary.reason_of(cell))
        trace = trace_of(cell)
        if trace and trace.fault:
            fault = trace.fault
            cause = (fault.mistake, fault.phase, fault.layers, fault.ranks, fault.nan)
        alike.setdefault((cell.verdict.status, cell.cell.fault, cause), []).append(cell)
    return list(alike.values())


def failing_condition(run: JudgedRun, names: Names) -> str:
    """Finds settings that every failing cell has and no passing one, as the page's filter reads them."""
    if run.status == "pass":
        return ""
    failing = [names[cell.id].axes for cell in having(run.cells, run.status) if not cell.is_baseline]
    passing = [names[cell.id].axes for cell in having(run.cells, "pass")]
    return "; or ".join(separating(failing, passing))


def where(run: JudgedRun, names: Names) -> str:
    condition = failing_condition(run, names)
    return condition and f"Every {run.status} cell, and no passing one, has {condition}."


def not_tested(run: JudgedRun, names: Names) -> list[str]:
    """Lists what the run leaves open, each with the cells that it concerns."""
    ran = having(run.cells, "inconclusive", "pass", "baseline")
    cells_by_gap: dict[str, list[JudgedCell]] = {}
    for cell in ran:
        gaps = ["accuracy"] if summary.accuracy_untested(cell) else []
        for gap in gaps + summary.not_covered(cell):
            cells_by_gap.setdefault(gap, []).append(cell)
    gaps_by_place: dict[str, list[str]] = {}
    for gap, cells in cells_by_gap.items():
        place = f" (in {name_cells(cells, names)})"
        if len(cells) == len(run.cells):
            place = ""
        elif len(cells) > 1 and cells in (having(ran, "pass"), having(ran, "pass", "baseline")):
            place = " (in any passing cell)"
        gaps_by_place.setdefault(place, []).append(gap)
    lines = list(run.untested)
    for place, gaps in gaps_by_place.items():
        lines.append(", ".join(gaps) + place)
    return lines


def emulation(cells: Sequence[JudgedCell]) -> list[str]:
    """Says what a CPU did in the place of a GPU."""
    sentences = []
    if any(map(summary.emulated_graphs, cells)):
        sentences.append("CUDA graphs were emulated on the CPU.")
    if any(trace and trace.interpreted for trace in map(trace_of, cells)):
        sentences.append("Triton kernels were interpreted on the CPU, for short contexts only.")
    if used := sorted(set().union(*map(summary.stand_ins, cells))):
        sentences.append(f"Stand-ins: {'; '.join(used)}.")
    return sentences


def run_notes(run: JudgedRun) -> list[str]:
    """Lists the sweep's own notes, after one for each known failure."""
    notes = []
    for cell in sorted(run.cells, key=lambda cell: not cell.recovered):
        known = cell.known_failure
        if known and (cell.recovered or cell.excused):
            outcome = "passes again" if cell.recovered else "still fails"
            notes.append(f"Known failure {outcome}: {known.reason} ({known.link})")
        if cell.result.state == "measured" and cell.tracer and cell.tracer.state == "unsupported":
            notes.append(f"Probes took the tracer's place: {cell.tracer.reason}")
    return [*dict.fromkeys(notes), *run.notes]


def tracer_notes(run: JudgedRun) -> list[str]:
    notes: list[str] = []
    for trace in filter(None, map(trace_of, run.cells)):
        notes += trace.notes
    return list(dict.fromkeys(notes))


def certainty(run: JudgedRun) -> list[str]:
    """Says what the passes rest on, and how small a drop in score the run could have seen."""
    sentences = []
    support = Counter(map(summary.detector_summary, having(run.cells, "pass")))
    for evidence, cells in support.most_common():
        sentences.append(f"In {count(cells, 'passing cell')}: {evidence}.")
    drops = []
    for score in map(summary.score_summary, run.cells):
        if score and score.paired:
            drops.append(score.paired.detectable_drop)
    if None in drops:
        sentences.append("With so few right answers, even a total loss could go unnoticed in a score.")
    elif drops:
        least = points(max(filter(None, drops), default=0))
        sentences.append(f"A drop in score of {least} points is detectable in every cell.")
    if drops:
        rate = 100 * run.rules.false_alarm_rate
        sentences.append(f"False alarms are budgeted at {rate:g}% of healthy sweeps.")
    return sentences
