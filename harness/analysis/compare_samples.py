"""Judges lm-eval's sample files against each other: two files, or two outputs task by task and group by group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from harness.core.evidence import Evidence, Sample
from harness.store.lm_eval_output import Output
from harness.store.lm_eval_samples import (
    SampleFile,
    read_sample_file,
    require_same_items,
    require_same_requests,
    score_names,
    some,
)
from harness.util.errors import UsageError
from harness.verdict.records import PairedScore, Rules, Verdict

TEXT_CHARS = 24  # Only scores are paired, so a response is not kept whole.
DATED = "the prompts differ in the date that the chat template writes, and in nothing else"

Remarks = dict[str, list[str]]


@dataclass(frozen=True)
class MetricScore(PairedScore):
    metric: str


@dataclass
class PairedTask:
    """Holds both sides of a task. `gaps` are what should have been judged and cannot be."""

    base: list[Sample] = field(default_factory=list)
    new: list[Sample] = field(default_factory=list)
    scores: dict[str, tuple[str, str]] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    not_judged: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _is_in_order(file: SampleFile) -> bool:
    """Tells whether every question has its filters in the same order."""
    for first, second in pairwise(file.filters.values()):
        if any(row.number > second[doc_id].number for doc_id, row in first.items()):
            return False
    return True


def _with_names_of(file: SampleFile, other: SampleFile, task: PairedTask) -> SampleFile:
    """Gives filters without names those of the other side, in order."""
    if file.is_named or not other.is_named or len(file.filters) != len(other.filters) or not _is_in_order(other):
        return file
    task.notes.append(f"one side names no filters, so they are paired in order: {some(list(other.filters))}")
    return replace(file, filters=dict(zip(other.filters, file.filters.values(), strict=True)))


def _choose_scores(base: SampleFile, new: SampleFile, lower_is_better: Iterable[str], task: PairedTask) -> None:
    # A side whose requests all failed has no metrics. Its failures then make the verdict.
    before = base.kinds()
    after = new.kinds() or before
    before = before or after
    judged = []
    for pair in sorted(before | after):
        metric = pair[0]
        old = before.get(pair, "absent")
        now = after.get(pair, "absent")
        if metric in lower_is_better:
            task.not_judged.append(f"{metric} (lower is better)")
        elif old == now == "0 or 1":
            judged.append(pair)
        elif old == now == "not 0 or 1":
            task.not_judged.append(f"{metric} (not 0 or 1)")
        else:
            unscored = (new if old == "0 or 1" else base).unscored(*pair)
            task.not_judged.append(f"{metric} ({old} in BASE, {now} in NEW; see doc_id {some(unscored)})")
            task.gaps.append(task.not_judged[-1])
    task.scores = score_names(judged)


def _pair(
    base_path: Path, new_path: Path, lower_is_better: Iterable[str] = (), first_id: int | None = None
) -> PairedTask:
    task = PairedTask()
    base = read_sample_file(base_path, TEXT_CHARS)
    new = read_sample_file(new_path, TEXT_CHARS)
    require_same_requests(base, new)
    base = _with_names_of(base, new, task)
    new = _with_names_of(new, base, task)
    if base.filters.keys() != new.filters.keys():
        raise UsageError(f"the filters differ: BASE has {some(list(base.filters))}, NEW has {some(list(new.filters))}")
    _choose_scores(base, new, lower_is_better, task)
    if any(row.prompt != base.questions[doc_id].prompt for doc_id, row in new.questions.items()):
        task.notes.append(DATED)
    task.base = list(base.samples(task.scores, first_id))
    del base  # At a million rows, there is no room for both sides' rows and samples.
    for old, sample in zip(task.base, new.samples(task.scores, first_id), strict=True):
        task.new.append(replace(sample, prompt_hash=old.prompt_hash))
    return task


def _is_judged(task: PairedTask) -> bool:
    return bool(task.scores) or not task.not_judged


def _nothing_to_judge(remarks: Remarks) -> UsageError:
    return UsageError(f"only scores of 0 and 1 can be paired, and there are none: {some(remarks['not_judged'])}")


def _judge(reference: str, tasks: Sequence[PairedTask], rules: Rules) -> Verdict:
    """Judges the questions of these tasks, which have the same scores, as one set."""
    # These import scipy, which a refusal need not wait for.
    from harness.verdict.floor import unmeasured_floor
    from harness.verdict.judge import compare, conclude

    whole = PairedTask()
    for task in tasks:
        whole.base += task.base
        whole.new += task.new
        whole.gaps += task.gaps
    base = Evidence(samples=tuple(whole.base))
    comparison = compare(reference, base, Evidence(samples=tuple(whole.new)), unmeasured_floor(base), rules)
    scores = []
    for score in comparison.scores:
        metric, _ = tasks[0].scores[score.filter]
        scores.append(MetricScore(**vars(score), metric=metric))
    comparison = replace(comparison, scores=tuple(scores))
    gaps = sorted(set(whole.gaps))
    if gaps and comparison.status == "pass":
        reason = f"cannot be compared: {some(gaps)}; for the rest, {comparison.reason}"
        comparison = comparison.inconclusive(reason)
    return conclude([comparison])


def _remarks(tasks: dict[str, PairedTask]) -> Remarks:
    """Gives each remark once, with its tasks unless it holds for all."""
    owners: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, task in tasks.items():
        metrics = [metric for metric, _ in task.scores.values()]
        for title, items in {"judged": metrics, "not_judged": task.not_judged, "notes": task.notes}.items():
            for item in dict.fromkeys(items):
                owners[title, item].append(name)
    remarks: Remarks = {"judged": [], "not_judged": [], "notes": []}
    for (title, item), names in owners.items():
        remarks[title].append(item if len(names) == len(tasks) else f"{item} in {some(names)}")
    return remarks


def compare_files(base: Path, new: Path, rules: Rules) -> tuple[dict[str, Verdict], Remarks]:
    task = _pair(base, new)
    remarks = _remarks({new.name: task})
    if not _is_judged(task):
        raise _nothing_to_judge(remarks)
    return {new.name: _judge(base.name, [task], rules)}, remarks


def _members(name: str, groups: dict[str, list[str]]) -> set[str]:
    """Collects a task or group, and all that lies under it."""
    members = {name}
    waiting = [name]
    while waiting:
        inner = set(groups.get(waiting.pop(), ())) - members
        members |= inner
        waiting += inner
    return members


def _pools(tasks: dict[str, PairedTask], groups: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Yields the largest groups whose tasks have the same scores, then each task that is in none."""
    pooled: set[str] = set()
    for name in [*sorted(groups, key=lambda group: -len(_members(group, groups))), *tasks]:
        members = sorted(_members(name, groups) & tasks.keys())
        is_uniform = all(tasks[member].scores == tasks[members[0]].scores for member in members)
        if is_uniform and not pooled.issuperset(members):
            pooled.update(members)
            yield name, members


def compare_outputs(base: Output, new: Output, rules: Rules) -> tuple[dict[str, Verdict], Remarks]:
    """Judges each group as a whole. One of its tasks can still raise an alarm that the rest would drown."""
    require_same_items("the tasks differ", base.files.keys(), new.files.keys())
    tasks = {}
    questions = 0
    for name in sorted(base.files):
        lower_is_better = {metric for task, metric in base.lower_is_better | new.lower_is_better if task == name}
        try:
            tasks[name] = _pair(base.files[name], new.files[name], lower_is_better, questions)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from error
        questions += len(tasks[name].base)
    remarks = _remarks(tasks)
    if not any(map(_is_judged, tasks.values())):
        raise _nothing_to_judge(remarks)
    judged = {name: task for name, task in tasks.items() if _is_judged(task) or task.gaps}
    pools = dict(_pools(judged, base.groups | new.groups))
    pooled: set[str] = set()
    for members in pools.values():
        if len(members) > 1:
            pooled.update(members)
    within = sorted(pooled - pools.keys())
    # The pools share the false-alarm rate. If there are tasks within them, those share one half of it.
    halves = 2 if within else 1
    verdicts = {}
    for name, members in pools.items():
        pool = [tasks[member] for member in members]
        verdicts[name] = _judge("BASE", pool, replace(rules, comparisons=halves * len(pools)))
    for name in within:
        verdict = _judge("BASE", [tasks[name]], replace(rules, comparisons=halves * len(within)))
        if verdict.status == "regression":
            verdicts[name] = verdict
    return verdicts, remarks
