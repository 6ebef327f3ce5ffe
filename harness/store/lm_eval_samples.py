"""Reads lm-eval's `--log_samples` files, which have a row for each question and filter, in any order."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

from harness.core.evidence import Completion, Evidence, Sample
from harness.store.lm_eval_rows import SampleRow, parse_row
from harness.util.errors import UsageError
from harness.util.files import stream_rows

SHOWN = 5
MAX_FILTERS = 1000
ONLY_FILTER = "none"

# What a metric is over a file's answered questions.
Kind = Literal["0 or 1", "not 0 or 1", "incomplete", "absent"]


@dataclass(frozen=True)
class SampleFile:
    """Holds each filter's rows by `doc_id`. Filters that the rows do not name are numbered."""

    path: Path
    filters: dict[str, dict[int, SampleRow]]
    is_named: bool

    @property
    def questions(self) -> dict[int, SampleRow]:
        return next(iter(self.filters.values()))

    def has_failed(self, doc_id: int) -> bool:
        return any(rows[doc_id].text is None for rows in self.filters.values())

    def kinds(self) -> dict[tuple[str, str], Kind]:
        """Says what values each metric takes under each filter."""
        answered = [doc_id for doc_id in self.questions if not self.has_failed(doc_id)]
        kinds: dict[tuple[str, str], Kind] = {}
        for name, rows in self.filters.items():
            distinct = {tuple(rows[doc_id].marks.items()) for doc_id in answered}
            seen = defaultdict(list)
            for metric, mark in chain.from_iterable(distinct):
                seen[metric].append(mark)
            for metric, marks in seen.items():
                if "other" in marks:
                    kinds[metric, name] = "not 0 or 1"
                elif "missing" in marks or len(marks) < len(distinct):
                    kinds[metric, name] = "incomplete"
                else:
                    kinds[metric, name] = "0 or 1"
        return kinds

    def unscored(self, metric: str, name: str) -> list[int]:
        """Lists the answered questions that have no 0 or 1 under this metric and filter."""
        rows = self.filters[name]
        lacking = (doc_id for doc_id, row in rows.items() if row.marks.get(metric) not in ("right", "wrong"))
        return sorted(doc_id for doc_id in lacking if not self.has_failed(doc_id))

    def samples(self, scores: dict[str, tuple[str, str]], first_id: int | None = None) -> Iterator[Sample]:
        """Yields samples with a mark for each of `scores`. With `first_id`, they are numbered anew."""
        shared: dict[tuple[bool, ...], dict[str, bool]] = {}
        for position, doc_id in enumerate(sorted(self.questions)):
            row = self.questions[doc_id]
            sample_id = doc_id if first_id is None else first_id + position
            if self.has_failed(doc_id):
                place = "" if first_id is None else f" in {self.path.name}"
                yield Sample(sample_id, row.prompt, Completion(error=f"doc_id {doc_id} has no response{place}"))
                continue
            marks = tuple(self.filters[name][doc_id].marks[metric] == "right" for metric, name in scores.values())
            correct = shared.setdefault(marks, dict(zip(scores, marks, strict=True)))
            yield Sample(sample_id, row.prompt, Completion(row.text or ""), correct)


def some(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items[:SHOWN])) + (f" and {len(items) - SHOWN} more" if len(items) > SHOWN else "")


def _question_of(row: SampleRow) -> tuple[str, str, str]:
    return row.prompt, row.target, row.settings


def _check_whole(file: SampleFile, unit: str) -> None:
    doc_ids = set().union(*file.filters.values())
    for name, rows in file.filters.items():
        if lacking := sorted(doc_ids - rows.keys()):
            message = f"{file.path}: no row for the filter {name} of doc_id {some(lacking)}; is the file cut short"
            if not file.is_named:
                doc_id, row = next(iter(rows.items()))
                message += f", or is {unit} {row.number} a duplicate of {unit} {file.questions[doc_id].number}"
            raise UsageError(f"{message}?")
        for doc_id, row in rows.items():
            if _question_of(row) != _question_of(first := file.questions[doc_id]):
                places = f"{unit}s {first.number} and {row.number}"
                raise UsageError(f"{file.path}, {places}: two different questions have doc_id {doc_id}")


def read_sample_file(path: Path, text_chars: int | None = None) -> SampleFile:
    """Streams the file, and keeps the first `text_chars` characters of each response."""
    filters: dict[str, dict[int, SampleRow]] = defaultdict(dict)
    is_named = None
    unit, logged_rows = stream_rows(path)
    for number, logged in logged_rows:
        where = f"{path}, {unit} {number}"
        doc_id, row = parse_row(logged, number, where, text_chars)
        if is_named is None:
            is_named = "filter" in logged
        if is_named != ("filter" in logged):
            raise UsageError(f"{where}: some rows name their filter and some do not")
        if is_named:
            name = str(logged["filter"]).lower()
        else:  # Before 0.4.7, only their order tells a question's rows apart.
            name = next(name for name in map("filter-{}".format, count(1)) if doc_id not in filters[name])
        if (earlier := filters[name].setdefault(doc_id, row)) is not row:
            raise UsageError(f"{where}: a duplicate of {unit} {earlier.number} (doc_id {doc_id}, {name})")
        if len(filters) > MAX_FILTERS:
            raise UsageError(f"{where}: more than the limit of {MAX_FILTERS:,} filters")
    if not filters:
        raise UsageError(f"{path}: holds no samples")
    if not is_named and len(filters) == 1:
        filters = {ONLY_FILTER: filters["filter-1"]}
    file = SampleFile(path, dict(filters), bool(is_named))
    _check_whole(file, unit)
    return file


def score_names(pairs: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Names each score after its filter or, if there are several metrics, as `metric,filter`."""
    ordered = sorted(pairs)
    if len({metric for metric, _ in ordered}) == 1:
        return {name: (metric, name) for metric, name in ordered}
    return {f"{metric},{name}": (metric, name) for metric, name in ordered}


def read_samples(path: Path) -> Evidence:
    """Reads each metric that is 0 or 1 throughout, under its name from `score_names`."""
    file = read_sample_file(path)
    kinds = file.kinds()
    scores = score_names(pair for pair, kind in kinds.items() if kind == "0 or 1")
    if kinds and not scores:
        metrics = sorted({metric for metric, _ in kinds})
        raise UsageError(f"{path}: only scores of 0 and 1 can be paired, and it has others in {some(metrics)}")
    return Evidence(samples=tuple(file.samples(scores)))


def require_same_items(problem: str, base: Set[Any], new: Set[Any], noun: str = "") -> None:
    lonely = []
    for side, items in (("BASE", base - new), ("NEW", new - base)):
        if items:
            lonely.append(f"only {side} has {noun}{some(sorted(items))}")
    if lonely:
        raise UsageError(f"{problem}: {'; '.join(lonely)}")


def require_same_requests(base: SampleFile, new: SampleFile) -> None:
    """Refuses other questions, targets or generation settings. A chat template's date may differ."""
    before = base.questions
    after = new.questions
    require_same_items("the question sets differ", before.keys(), after.keys(), "doc_id ")

    def differing(part: str) -> list[int]:
        return sorted(key for key in after if getattr(before[key], part) != getattr(after[key], part))

    if changed := differing("undated_prompt"):
        advice = "use the same task, shots, template and seed"
        raise UsageError(f"the prompts differ for doc_id {some(changed)}; {advice}")
    if changed := differing("target"):
        advice = "use the same task and version of its data"
        raise UsageError(f"the targets differ for doc_id {some(changed)}; {advice}")
    if changed := differing("settings"):
        old = json.loads(before[changed[0]].settings)
        now = json.loads(after[changed[0]].settings)
        differences = []
        for name in sorted(old | now):
            in_base, in_new = old.get(name, "unset"), now.get(name, "unset")
            if in_base != in_new:
                differences.append(f"{name} is {in_base!r:.80} in BASE and {in_new!r:.80} in NEW")
        raise UsageError(f"the generation settings differ for doc_id {some(changed)}: {some(differences)}")
