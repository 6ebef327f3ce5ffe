"""Why two servers' answers to the same requests cannot be compared token by token."""

from collections.abc import Iterable, Mapping
from itertools import islice

from harness.core.evidence import Completion, Evidence
from harness.verdict.distance import Answer
from harness.verdict.labels import clashing_labels, same_prompt

INSPECTED_ANSWERS = 100  # A server labels all of its answers alike.


def unmatched_labels(expected: Mapping[str, Completion], answers: Iterable[Answer]) -> str | None:
    """`expected` holds the reference's answers by prompt hash."""
    for answer in islice(answers, INSPECTED_ANSWERS):
        reference = expected.get(answer.prompt_hash)
        if reference and (clash := clashing_labels(reference, answer.completion)):
            theirs, ours = (label[:40] for label in clash)
            return f"the labels of the two sides' tokens differ ({theirs!r} and {ours!r}), so no logprob can be matched"
    return None


def other_prompts(expected: Mapping[str, Completion], cell: Evidence) -> str | None:
    differing = 0
    for sample in cell.samples:
        reference = expected.get(sample.prompt_hash)
        differing += reference is not None and not same_prompt(reference, sample.completion)
    if not differing:
        return None
    return (
        f"the chat templates made different prompts of {differing} questions, as one with the day's date does, "
        "so only their scores can be compared"
    )
