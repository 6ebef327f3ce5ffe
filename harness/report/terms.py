"""The project's own terms, for a report to define where it uses them. docs/glossary.md says more."""

import re

TERMS = {
    "cell": "A cell is one engine configuration.",
    "baseline": "Its baseline is the engine it is compared with, by default stock vLLM.",
    "divergence": "Divergence is how far logprobs move from the reference's, in nats.",
    "noise floor": "The noise floor is the divergence between two healthy engines, from rounding alone.",
    "tracer": "A tracer is a small made-up model with the real one's KV cache, whose exact logits are known.",
    "probe": "A probe is a made-up prompt that exercises one condition of the KV cache.",
    "canary": "A canary is a cell with a fault injected on purpose, which the run must catch.",
    "twin": "A twin is the same cell in an earlier run.",
    "anchor": "The anchor is a fixed earlier run, kept to catch slow drift.",
    "integrated": "The integrated allocator is kvharness's own, used in place of vLLM's.",
}


def definitions_for(text: str, always: str = "cell baseline") -> list[str]:
    """Of the terms that the text uses."""
    words = f"{always} " + text.lower().replace("noise-floor", "noise floor").replace("canaries", "canary")
    return [definition for term, definition in TERMS.items() if re.search(rf"\b{term}", words)]
