"""The block for a pull request, from two outputs of lm-eval."""

from collections.abc import Mapping

from harness.analysis.compare_samples import MetricScore, Remarks
from harness.report.lm_eval_table import ScoreRow, paired_table, score_table
from harness.report.markdown_text import bullets, grid, shell_block, table_row
from harness.store.lm_eval_about import About, TaskFacts
from harness.util.text import GLYPHS, count
from harness.verdict.records import SEVERITY, Verdict, worst

MAX_SCORES = 40
MAX_REMARKS = 8
NOT_IN_THESE_FILES = (
    "lm-eval's files hold no tracer's result, TTFT, TPOT or throughput, and not the server's hardware, commit or "
    "`vllm serve` command. `kvharness sweep` records them."
)

NamedScore = tuple[str, MetricScore]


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
