"""Reads lm-eval's `--log_samples` files in any of their layouts: a row for each question and filter."""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

from harness.core.evidence import MAX_TOKENS_NAMES, Completion, Sample
from harness.util.errors import UsageError
from harness.util.files import digest, lower_keys, stream_rows

# `other` is any value but 0 and 1, such as a perplexity.
Mark = Literal["right", "wrong", "other", "missing"]

NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
NOT_METRICS |= {"doc_hash", "prompt_hash", "target_hash"}
# As the chat templates of Llama 3, SmolLM3, Granite, gpt-oss and Mistral write the day on which they are applied.
TEMPLATE_DATE = re.compile(
    r"""(?:Today(?:'s)? [Dd]ate(?::| is)|Current [Dd]ate:|The current date is|"yesterday\\?" is) """
    r"(\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4})"
)
OBJECT_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+>")  # Of an image, which lm-eval may log by its repr.

SHOWN = 5
MAX_FILTERS = 1000
ONLY_FILTER = "none"

# What a metric is over a file's answered questions.
Kind = Literal["0 or 1", "not 0 or 1", "incomplete", "absent"]


@dataclass(frozen=True, slots=True)
class SampleRow:
    """Holds the hashes of a row's prompt and target. `text` is None if a request failed."""

    number: int
    prompt: str
    undated_prompt: str
    target: str
    settings: str
    text: str | None
    marks: dict[str, Mark]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _in_order(value: Any) -> list[Any]:
    """Lists arguments, which lm-eval has written as mappings with numbered keys since 0.4.3."""
    if isinstance(value, dict):
        numbered = lower_keys(value)
        return [numbered[key] for key in sorted(numbered, key=lambda key: (len(key), key))]
    return value if isinstance(value, list) else [value]


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """Gives generation settings one spelling, by lm-eval's rules, and drops those that change nothing."""
    settings = {}
    for name, value in lower_keys(given).items():
        if value is not None:
            settings[name] = int(value) if isinstance(value, float) and value.is_integer() else value
    if limits := [settings.pop(name) for name in MAX_TOKENS_NAMES if name in settings]:
        settings["max_gen_toks"] = limits[0]
    if stops := {str(stop) for stop in _leaves(settings.pop("until", None)) if stop is not None}:
        settings["until"] = sorted(stops)
    if settings.get("do_sample") is False:
        settings.pop("temperature", None)
    if settings.get("temperature"):
        settings["do_sample"] = True
    for name in ("do_sample", "temperature", "min_tokens"):
        if not settings.get(name):
            settings.pop(name, None)
    return settings


def _requests(row: dict[str, Any]) -> tuple[Any, str]:
    """Returns all that the model was shown, and the generation settings as JSON."""
    shown: list[list[Any]] = []
    settings: dict[str, Any] = {}
    for request in _in_order(row.get("arguments") or []):
        parts = _in_order(request)
        if len(parts) > 1 and isinstance(parts[1], dict):
            own = _settings(parts[1])
            if not shown:
                settings = own
            parts = [parts[0], *parts[2:], *([own] if own != settings else [])]
        shown.append(parts)
    prompt: Any = shown
    while isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    prompt = prompt or row.get("prompt_hash") or row.get("doc_hash") or row.get("doc")
    return prompt, json.dumps(settings, sort_keys=True)


def _undated(prompt: Any, doc: Any) -> Any:
    """Removes a chat template's date. One that the document holds is part of the question, and stays."""

    def without_date(match: re.Match[str]) -> str:
        return match[0] if match[1] in str(doc) else match[0].removesuffix(match[1])

    if isinstance(prompt, list):
        return [_undated(part, doc) for part in prompt]
    if isinstance(prompt, dict):
        return {key: _undated(part, doc) for key, part in prompt.items()}
    if isinstance(prompt, str) and any(word in prompt for word in ("ate: ", "ate is ", " at 0x")):  # For speed.
        return OBJECT_ADDRESS.sub(">", TEMPLATE_DATE.sub(without_date, prompt))
    return prompt


def _mark(value: Any) -> Mark:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "missing"
    if value in (0, 1):
        return "right" if value else "wrong"
    return "other"


@lru_cache(maxsize=1024)
def _shared(marks: tuple[tuple[str, Mark], ...]) -> dict[str, Mark]:
    """Shares one dict between the many rows that have the same marks."""
    return dict(marks)


def _marks(row: dict[str, Any]) -> dict[str, Mark]:
    """Reads a row's metrics, which it does not list before 0.4.7."""
    if isinstance(row.get("metrics"), list):
        names = {str(name).lower() for name in row["metrics"]} | (row.keys() & {"exact_match", "acc"})
    else:
        names = row.keys() - NOT_METRICS
    return _shared(tuple((name, _mark(row.get(name))) for name in sorted(names)))


def _text(row: dict[str, Any]) -> str | None:
    """Returns the first response, unless any of the row's requests has none."""
    responses = [_leaves(request) for request in _in_order(row.get("resps", ""))]
    if not responses or any(not repeats or None in repeats for repeats in responses):
        return None
    # Up to 0.4.2 a null may be a filter's own result. Later versions write that as text.
    is_old = isinstance(row.get("arguments"), list) and "resps" in row
    if not is_old and None in _leaves(row.get("filtered_resps", "")):
        return None
    return str(responses[0][0])


def parse_row(row: dict[str, Any], number: int, where: str, text_chars: int | None) -> tuple[int, SampleRow]:
    """Returns the row's `doc_id`, and the row with the first `text_chars` characters of its response."""
    doc_id = row.get("doc_id")
    if isinstance(doc_id, float) and doc_id.is_integer():  # As pandas may save it.
        doc_id = int(doc_id)
    marks = _marks(row)
    text = _text(row)
    if type(doc_id) is not int or not (marks or text is None):
        raise UsageError(f"{where}: not a row of `lm_eval --log_samples`, which has an integer doc_id and a metric")
    prompt, settings = _requests(row)
    undated = _undated(prompt, row.get("doc"))
    prompt_hash = digest(prompt)
    return (
        doc_id,
        SampleRow(
            number=number,
            prompt=prompt_hash,
            undated_prompt=prompt_hash if undated == prompt else digest(undated),
            target=digest(str(row.get("target", row.get("target_hash")))),  # Newer versions log it as text.
            settings=sys.intern(settings),
            text=text and text[:text_chars],
            marks=marks,
        ),
    )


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
