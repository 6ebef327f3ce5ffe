"""A diagnosis as plain text."""

from typing import Any

from harness.diagnose.search.locate import Location
from harness.util.text import printable

LABEL_WIDTH = 11
SHOWN_PROMPT_CHARS = 200

Rows = list[tuple[str, str]]


def _where(place: Location) -> str:
    parts = [f"output token {place.output_token}, in {place.phase}, at length {place.context_tokens}"]
    if place.block:
        parts.append(f"slot {place.tokens_in_block} of block {place.block}")
    for name, past in (("first chunk", place.beyond_chunk_tokens), ("window", place.beyond_window_tokens)):
        if past is not None:
            parts.append(f"{past} beyond the {name}" if past > 0 else f"inside the {name}")
    parts.append("alone" if place.alone else "only in a batch")
    parts.append("on a fresh pool" if place.fresh_pool else "only on a used pool")
    return "; ".join(parts)


def _answer(summary: dict[str, Any], side: str) -> str:
    top = ", ".join(f"{token!r} {value:.3f}" for token, value in list(summary[f"{side}_logprobs"].items())[:3])
    return f"{summary[side]!r}  (last token's logprobs: {top or 'NaN'})"


def _needs(summary: dict[str, Any]) -> Rows:
    experiments = summary.get("experiments", [])
    rows = [("Needs", ", and ".join(summary["needs"]) or "nothing that was tested")]
    for label, failure in (("Gone", "gone"), ("Stays", "stays"), ("Untested", "untested")):
        rows.append((label, "; ".join(each["change"] for each in experiments if each["failure"] == failure)))
    return rows


def _case(summary: dict[str, Any]) -> Rows:
    requests = f"{summary['requests']}" + ("" if summary["minimal"] else " (fewer may do)")
    rows = [("Settings", ", ".join(summary["settings"]) or "none that differ from the baseline")]
    if summary.get("method") == "tracer":
        return [*rows, ("Requests", f"{requests}: {summary['smallest']}")]
    prompt = summary["prompt"]
    return [
        *rows,
        ("Requests", requests),
        ("Where", _where(Location(**summary["location"]))),
        ("Prompt", f"{'...' * (len(prompt) > SHOWN_PROMPT_CHARS)}{prompt[-SHOWN_PROMPT_CHARS:]!r}"),
    ]


def _labelled(rows: Rows) -> list[str]:
    return [f"{label + ':':<{LABEL_WIDTH}}{text}" for label, text in rows if text]


def in_words(summary: dict[str, Any]) -> str:
    """What the model wrote is quoted with its control characters escaped."""
    rows = [("Found", summary.get("reason", "")), *_needs(summary), *_case(summary)]
    if summary["expected_logprobs"]:
        rows += [("Expected", _answer(summary, "expected")), ("Actual", _answer(summary, "actual"))]
    rows.append(("Observed", "; ".join(summary.get("observations", []))))

    lines = [f"INJECTED FAULT: {summary['injected_fault']}"] if summary["injected_fault"] else []
    lines += _labelled(rows)
    lines.append("Likely kinds of fault:" if summary["suspects"] else "No known kind of fault fits.")
    for number, suspect in enumerate(summary["suspects"], 1):
        doubts = "".join(f"; unexplained: {phrase}" for phrase in suspect["unexplained"])
        lines.append(f"  {number}. {suspect['kind']}: {'; '.join(suspect['evidence'])}{doubts}")

    rows = [("Note", note) for note in summary.get("notes", [])]
    rows.append(("Versions", ", ".join(f"{name} {value}" for name, value in summary["versions"].items())))
    rows.append(("Server", summary["command"]))
    return printable("\n".join(lines + _labelled(rows)))
