"""Writes scores as lm-eval tabulates them, and the pull-request block for two outputs of lm-eval."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from harness.analysis.compare_samples import MetricScore, Remarks
from harness.report.markdown_text import bullets, grid, shell_block, table_row
from harness.store.lm_eval_output import About, TaskFacts
from harness.util.text import GLYPHS, change, count
from harness.verdict.records import SEVERITY, PairedScore, Verdict, worst

SCORE_COLUMNS = ("Tasks", "Version", "Filter", "n-shot", "Metric", "", "Value", "", "Stderr")
PAIRED_COLUMNS = ("score", "questions", "before", "after", "change, points", "95% interval", "lost", "gained")
UNKNOWN = "N/A"
MAX_SCORES = 40
MAX_REMARKS = 8
NOT_IN_THESE_FILES = (
    "lm-eval's files hold no tracer's result, TTFT, TPOT or throughput, and not the server's hardware, commit or "
    "`vllm serve` command. `kvharness sweep` records them."
)

NamedScore = tuple[str, MetricScore]


@dataclass(frozen=True)
class ScoreRow:
    task: str
    version: str | None
    filter: str
    shots: str | None
    metric: str
    value: float  # The mean of `n` marks of 0 or 1.
    n: int

    @property
    def stderr(self) -> str:
        """Computes the standard error as lm-eval does, from the sample's standard deviation."""
        if self.n < 2:
            return UNKNOWN
        return f"{math.sqrt(self.value * (1 - self.value) / (self.n - 1)):.4f}"


def score_table(scores: Iterable[ScoreRow]) -> str:
    """Names a task in its first row only, as lm-eval does."""
    rows = []
    named = set()
    for score in sorted(scores, key=lambda score: (score.task, score.metric, score.filter)):
        task = ["", ""] if score.task in named else [score.task, score.version or UNKNOWN]
        named.add(score.task)
        figures = ["↑", f"{score.value:.4f}", "±", score.stderr]
        rows.append(table_row([*task, score.filter, score.shots or UNKNOWN, score.metric, *figures], 80))
    return grid(SCORE_COLUMNS, rows)


def paired_table(scores: Iterable[tuple[str, PairedScore]]) -> str:
    rows = []
    for name, score in sorted(scores, key=lambda named: named[0]):
        least_drop, most_drop = score.drop_interval
        fields = [
            name,
            f"{score.n:,}",
            f"{score.reference_score:.4f}",
            f"{score.score:.4f}",
            change(score.drop),
            f"{change(most_drop)} to {change(least_drop)}",
            f"{score.lost:,}",
            f"{score.gained:,}",
        ]
        rows.append(table_row(fields, 160))
    return grid(PAIRED_COLUMNS, rows)


def _scores(verdicts: Mapping[str, Verdict]) -> list[NamedScore]:
    scores = []
    for name, verdict in verdicts.items():
        for comparison in verdict.comparisons:
            scores += [(name, score) for score in comparison.scores if isinstance(score, MetricScore)]
    return scores


def _task(name: str, about: About) -> TaskFacts:
    return about.tasks.get(name, TaskFacts(name))


def _row(task: TaskFacts, score: MetricScore, value: float) -> ScoreRow:
    filter_name = score.filter.removeprefix(f"{score.metric},")
    return ScoreRow(task.name, task.version, filter_name, task.shots, score.metric, value, score.n)


def _tables(scores: list[NamedScore], before: About, after: About) -> list[str]:
    if not scores:
        return ["No scores: no question was answered on both sides."]
    shown = scores[:MAX_SCORES]
    blocks = [
        "**Before**",
        score_table(_row(_task(name, before), score, score.reference_score) for name, score in shown),
        "**After**",
        score_table(_row(_task(name, after), score, score.score) for name, score in shown),
        "**Paired**. All three tables are over the questions that both sides answered.",
        paired_table((f"{_task(name, after).name}, {score.filter}", score) for name, score in shown),
    ]
    if len(scores) > MAX_SCORES:
        blocks.append(f"{count(len(scores) - MAX_SCORES, 'more score')}, none of a worse task, with `--json`.")
    return blocks


def _findings(verdicts: Mapping[str, Verdict], remarks: Remarks, after: About) -> list[str]:
    findings = []
    for name, verdict in list(verdicts.items())[:MAX_SCORES]:
        findings.append(f"{_task(name, after).name}: {verdict.status}: {verdict.reason}")
    if any(score.drop_interval[1] < 0 for _, score in _scores(verdicts)):
        findings.append("After scores higher, beyond its interval. These files cannot show that it is right.")
    findings += [f"Not judged: {metric}" for metric in remarks["not_judged"][:MAX_REMARKS]]
    findings += [f"Note: {note}" for note in remarks["notes"][:MAX_REMARKS]]
    return findings


def _setup(before: About, after: About) -> str:
    facts = before.setup | after.setup
    if not facts:
        return "No results file came with the samples, so the model, the versions and the machine are not known."
    rows = []
    for fact in facts:
        rows.append(table_row([fact, *(side.setup.get(fact, "not recorded") for side in (before, after))]))
    return grid(["", "before", "after"], rows)


def lm_eval_block(verdicts: Mapping[str, Verdict], remarks: Remarks, before: About, after: About, command: str) -> str:
    verdicts = dict(sorted(verdicts.items(), key=lambda named: SEVERITY.index(named[1].status)))
    status = worst(verdict.status for verdict in verdicts.values())
    blocks = [
        f"## {GLYPHS[status]} kvharness, before and after: {status}",
        bullets(_findings(verdicts, remarks, after)),
        *_tables(_scores(verdicts), before, after),
        "### Setup",
        _setup(before, after),
        NOT_IN_THESE_FILES,
        shell_block(command),
    ]
    return "\n\n".join(blocks) + "\n"
