"""Gives a diagnosis as the data of diagnosis.json, and that data as plain text."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from harness.cases.failure import Failure, failure_in_words, requests_in_flight
from harness.core.serve_command import ServeCommand
from harness.diagnose.search.experiments import POOL_NEEDS, needed, needs_in_words
from harness.diagnose.search.investigate import Diagnosis, Provoked
from harness.diagnose.search.signs import SIGNS, UNSHOWN_SIGNS
from harness.diagnose.settings import Commands, is_on_cpu
from harness.engine.build import hardware
from harness.plugin.settings import FAULT
from harness.util.text import clip_start, printable

FORMAT = 1
LABEL_WIDTH = 11
SHOWN_PROMPT_CHARS = 200

Summary = dict[str, Any]
Rows = list[tuple[str, str]]


def _location(failure: Failure, needs: set[str]) -> dict[str, Any]:
    """Places the first wrong token. Inside the prompt, the output token is 0."""
    geometry = failure.geometry
    block = geometry.block_tokens
    prompt_tokens = len(failure.request.prompt)
    return {
        "output_token": max(failure.context - prompt_tokens + 1, 0),
        "context_tokens": failure.context,
        "phase": failure.phase,
        "block": block and failure.position // block + 1,
        "tokens_in_block": block and failure.position % block + 1,
        "beyond_chunk_tokens": geometry.chunk_tokens and prompt_tokens - geometry.chunk_tokens,
        "beyond_window_tokens": geometry.window_tokens and failure.context - geometry.window_tokens,
        "alone": len(failure.rounds[-1].requests) == 1,
        "fresh_pool": not needs & POOL_NEEDS,
    }


def summarise(commands: Commands, served: ServeCommand, provoked: Provoked, diagnosis: Diagnosis) -> Summary:
    """Returns the keys that a tracer's diagnosis and that of probes share. `served` is the smallest case's command."""
    smallest = diagnosis.smallest
    fault = provoked.trace and provoked.trace.fault
    observations = [phrase for name, phrase in SIGNS.items() if name in diagnosis.signs and name not in UNSHOWN_SIGNS]
    if fault and fault.conditions:
        observations.append(f"every wrong step had: {', '.join(fault.conditions)}")
    return {
        "format": FORMAT,
        "symptom": str(smallest.symptom),
        "injected_fault": served.env.get(FAULT),
        "command": served.shell(),
        "prefill_command": served.prefill and served.prefill.shell(),
        "real_command": commands.blended(diagnosis.setup).shell(),
        "settings": commands.described(diagnosis.setup),
        "needs": needs_in_words(diagnosis.experiments),
        "requests": len(smallest.requests),
        "minimal": diagnosis.minimal,
        "smallest": failure_in_words(smallest),
        "in_flight": requests_in_flight(provoked.first),
        "location": _location(smallest, needed(diagnosis.experiments)),
        "prompt": smallest.prompt,
        "expected": "".join(step.token for step in smallest.expected),
        "actual": "".join(step.token for step in smallest.actual),
        "expected_logprobs": smallest.expected[-1].top if smallest.expected else {},
        "actual_logprobs": smallest.actual[-1].top if smallest.actual else {},
        "fault": fault and asdict(fault),
        "experiments": list(map(asdict, diagnosis.experiments)),
        "observations": observations,
        "suspects": [asdict(suspect) | {"unexplained": ()} for suspect in diagnosis.suspects],
        "versions": {
            "vllm": smallest.geometry.vllm_version,
            "torch": smallest.geometry.torch_version,
            "kvharness": version("kvharness"),
            "hardware": hardware("cpu" if is_on_cpu(served) else "gpu"),
        },
    }


def _answer(summary: Summary, side: str) -> str:
    top = ", ".join(f"{token!r} {value:.3f}" for token, value in list(summary[f"{side}_logprobs"].items())[:3])
    return f"{summary[side]!r}  (last token's logprobs: {top or 'NaN'})"


def _labelled(rows: Rows) -> list[str]:
    return [f"{label + ':':<{LABEL_WIDTH}}{text}" for label, text in rows if text]


def in_words(summary: Summary) -> str:
    """Quotes what the model wrote, with its control characters escaped."""
    rows = [("Found", summary["reason"]), ("In flight", "; ".join(summary["in_flight"]))]
    rows.append(("Needs", ", and ".join(summary["needs"]) or "nothing that was tested"))
    for result in ("gone", "stays", "untested"):
        changes = [each["change"] for each in summary["experiments"] if each["failure"] == result]
        rows.append((result.capitalize(), "; ".join(changes)))
    rows.append(("Settings", ", ".join(summary["settings"]) or "none that differ from the baseline"))
    doubt = "" if summary["minimal"] else " (fewer may do)"
    rows.append(("Requests", f"{summary['requests']}{doubt}: {summary['smallest']}"))
    if summary["method"] == "probes" and summary["prompt"]:
        rows.append(("Prompt", repr(clip_start(summary["prompt"], SHOWN_PROMPT_CHARS))))
    if summary["expected_logprobs"]:
        rows += [("Expected", _answer(summary, "expected")), ("Actual", _answer(summary, "actual"))]
    rows.append(("Observed", "; ".join(summary["observations"])))

    lines = _labelled(rows)
    if summary["injected_fault"]:
        lines.insert(0, f"INJECTED FAULT: {summary['injected_fault']}")
    lines.append("Likely kinds of fault:" if summary["suspects"] else "No known kind of fault fits.")
    for number, suspect in enumerate(summary["suspects"], 1):
        lines.append(f"  {number}. {suspect['kind']}: {'; '.join(suspect['evidence'])}")

    rows = [("Note", note) for note in summary["notes"]]
    rows.append(("Versions", ", ".join(f"{name} {value}" for name, value in summary["versions"].items())))
    rows += [("Server", summary["command"]), ("Prefill", summary["prefill_command"])]
    return printable("\n".join(lines + _labelled(rows)))
