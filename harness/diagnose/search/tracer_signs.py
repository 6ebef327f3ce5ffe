"""What the whole check of a tracer shows of a fault. These are observations: no experiment is behind them."""

import re

from harness.core.trace import Trace
from harness.diagnose.search.locate import geometry_facts
from harness.diagnose.search.needs import kernel_block_tokens
from harness.diagnose.search.tracer_trials import Check, Sighting
from harness.tracer import conditions as c
from harness.tracer.model.spec import TracerSpec

# A fault this plain would show in every head that it touches.
PLAIN_TIMES_BOUND = 5
PLAIN_WRONG_STEPS = 50
# By the words of the hypothesis that fits. Any other is an "other mistake".
MISTAKES = {
    "foreign": re.compile(r"are read from|are zero|hold something else"),
    "window edge": re.compile(r"window's oldest block"),
    "truncated": re.compile(r"only the first"),
}


def _mistake(hypothesis: str | None) -> set[str]:
    if hypothesis is None:
        return set()
    return {next((name for name, words in MISTAKES.items() if words.search(hypothesis)), "other mistake")}


def _wrong_places(trace: Trace, contexts: slice) -> set[tuple[int, int]]:
    """Each as a layer and a KV head."""
    assert trace.error_map
    places = set()
    for place, prefill, decode in zip(
        trace.error_map.rows, trace.error_map.prefill, trace.error_map.decode, strict=True
    ):
        if any(error and error > trace.bound for error in prefill[contexts] + decode[contexts]):
            places.add(place)
    return places


def _of_places(trace: Trace, spec: TracerSpec) -> dict[str, object]:
    assert trace.error_map
    wrong = _wrong_places(trace, slice(None))
    wrong_layers = {layer for layer, _ in wrong}
    wrong_shapes = {spec.layers[layer] for layer in wrong_layers}
    right_layers = set(range(len(spec.layers))) - wrong_layers
    places_in_wrong_layers = {place for place in trace.error_map.rows if place[0] in wrong_layers}
    later_heads = {(layer, head) for layer, head in places_in_wrong_layers if head}
    is_plain = trace.largest_error >= PLAIN_TIMES_BOUND * trace.bound and trace.wrong_steps >= PLAIN_WRONG_STEPS
    return {
        "some heads": is_plain and wrong != places_in_wrong_layers,
        "some layers": is_plain and any(spec.layers[layer] in wrong_shapes for layer in right_layers),
        "first slot": later_heads and _wrong_places(trace, slice(1)) == later_heads,
    }


def signs_of(check: Check, smallest: Sighting, needs: set[str]) -> set[str]:
    """Keys of SIGNS."""
    trace = check.trace
    geometry = smallest.server.geometry
    facts = geometry_facts(geometry)
    del facts["padding"], facts["split"]
    facts["parted prefix"] = trace.false_hits
    facts["chunked"] = "long prompt" in needs
    mistakes: set[str] = set()
    if trace.fault and check.first:
        fault = trace.fault
        mistakes = _mistake(fault.hypothesis)
        facts |= _of_places(trace, check.first.server.tracer.spec)
        facts |= {
            "first block": fault.contexts[0] <= kernel_block_tokens(geometry),
            "nan": fault.nan,
            "at boundary": c.BLOCK_END in fault.conditions,
            "last block": c.LAST_BLOCK in fault.conditions,
            "decode": fault.phase == "decode",
            "prefill": smallest.position < len(smallest.request.prompt),
            "most steps": 2 * trace.wrong_steps > trace.steps,
            "lingers": "same batch" in needs and 1 in check.wrong_widths,
        }
    return {name for name, holds in facts.items() if holds} | mistakes
