"""Reduces one row of lm-eval's `--log_samples`, in any of its layouts, to what a comparison needs."""

import json
import math
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from harness.core.evidence import MAX_TOKENS_NAMES
from harness.util.errors import UsageError
from harness.util.files import digest, lower_keys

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
