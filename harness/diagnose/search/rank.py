"""Observes what accompanies a failure, and names the kinds of fault that would explain it all."""

from dataclasses import dataclass
from itertools import combinations

from harness.cases.failure import Failure
from harness.core.evidence import Geometry, GroupGeometry
from harness.core.trace import ErrorMap, Fault, Trace
from harness.diagnose.search.experiments import NEEDS, POOL_NEEDS, kernel_block_tokens
from harness.tracer import conditions as c
from harness.tracer.model.spec import spec_from_json

# A fault this plain would show in every head that it touches.
PLAIN_TIMES_BOUND = 5
PLAIN_WRONG_STEPS = 50

SIGNS = {
    "metadata units": "the backend's metadata counts in another block size than its view",
    "undeclared layout": "the resolved layout is not one that the backend declares",
    "first block": "it shows within the first kernel block",
    "several heads": "the model has several KV heads",
    "chunked": "a prompt of the failing batch was prefilled in several steps",
    "nan": "the logits are NaN",
    "at boundary": "each wrong token comes when the length is a multiple of the block",
    "last block": "the pool's last block was in use",
    "decode": "it goes wrong in decode",
    "same batch": "the requests must run together",
    "parted prefix": "a prompt that parts from an earlier one was served from the cache",
    "three requests": "no two of its requests were found to be enough",
    # Only a tracer shows these.
    "prefill": "the smallest case goes wrong within its prompt",
    "most steps": "most steps are wrong",
    "lingers": "steps stay wrong after the batch has gone",
    "first slot": "at a context of one token, only the first KV head is right",
    "some heads": "some KV heads of the wrong layers are right",
    "some layers": "other layers of the same shape are right",
    "foreign": "a block holds something else",
    "window edge": "the window's oldest block is lost",
    "truncated": "only the start of a sequence is read",
    "other mistake": "a mistake that no known kind makes gives these logits",
}
# They serve the ranking, and tell a reader nothing new.
UNSHOWN_SIGNS = ("several heads", "three requests", "chunked", "prefill", "foreign", "window edge", "truncated")

Facts = dict[str, object]


def _of_geometry(geometry: Geometry) -> Facts:
    group = geometry.attention or GroupGeometry("unknown", 0)
    return {
        "metadata units": group.metadata_block_tokens not in (None, group.kernel_block_tokens),
        "undeclared layout": group.declared_layouts and geometry.layout not in group.declared_layouts,
        "several heads": group.view_shape and len(group.view_shape) == 4 and group.view_shape[1] > 1,
    }


def _of_probes(first: Failure, smallest: Failure, needs: set[str]) -> Facts:
    block = kernel_block_tokens(smallest.geometry)
    needs_pool = bool(needs & POOL_NEEDS)
    prompts = {request.prompt for request in smallest.requests}
    begin_alike = any(one[:2] == other[:2] for one, other in combinations(prompts, 2))
    return {
        "first block": smallest.is_lone and smallest.context <= block,
        "parted prefix": begin_alike and "cache hit" in needs,
        "last block": needs_pool and c.LAST_BLOCK in first.conditions & smallest.conditions,
        "nan": smallest.actual and not smallest.actual[-1].top,
        "at boundary": first.context % block == smallest.context % block == 0,
        "three requests": len(smallest.requests) > 2,
        "decode": smallest.phase == "decode",
    }


def _wrong_places(errors: ErrorMap, bound: float, contexts: slice) -> set[tuple[int, int]]:
    """Returns each layer and KV head that is wrong at one of these contexts."""
    places = set()
    for place, prefill, decode in zip(errors.rows, errors.prefill, errors.decode, strict=True):
        if any(error and error > bound for error in prefill[contexts] + decode[contexts]):
            places.add(place)
    return places


def _of_error_map(trace: Trace, errors: ErrorMap) -> Facts:
    layers = spec_from_json(trace.spec).layers
    wrong = _wrong_places(errors, trace.bound, slice(None))
    wrong_layers = {layer for layer, _ in wrong}
    wrong_shapes = {layers[layer] for layer in wrong_layers}
    right_layers = set(range(len(layers))) - wrong_layers
    places_in_wrong_layers = {place for place in errors.rows if place[0] in wrong_layers}
    later_heads = {(layer, head) for layer, head in places_in_wrong_layers if head}
    is_plain = trace.largest_error >= PLAIN_TIMES_BOUND * trace.bound and trace.wrong_steps >= PLAIN_WRONG_STEPS
    return {
        "some heads": is_plain and wrong != places_in_wrong_layers,
        "some layers": is_plain and any(layers[layer] in wrong_shapes for layer in right_layers),
        "first slot": later_heads and _wrong_places(errors, trace.bound, slice(1)) == later_heads,
    }


def _of_fault(trace: Trace, fault: Fault, smallest: Failure) -> Facts:
    return {
        "first block": fault.contexts[0] <= kernel_block_tokens(smallest.geometry),
        "nan": fault.nan,
        "at boundary": c.BLOCK_END in fault.conditions,
        "last block": c.LAST_BLOCK in fault.conditions,
        "decode": fault.phase == "decode",
        "prefill": smallest.phase == "prefill",
        "most steps": 2 * trace.wrong_steps > trace.steps,
        "foreign": fault.mistake == "foreign",
        "window edge": fault.mistake == "window edge",
        "truncated": fault.mistake == "truncated",
        "other mistake": fault.mistake == "other",
    }


def signs_of(
    first: Failure, smallest: Failure, needs: set[str], trace: Trace | None, wrong_widths: frozenset[int]
) -> frozenset[str]:
    """Returns the keys of SIGNS that hold. `trace` is that of a tracer's whole check, and None for probes."""
    facts = _of_geometry(smallest.geometry)
    facts["chunked"] = "long prompt" in needs
    if trace is None:
        facts |= _of_probes(first, smallest, needs)
    else:
        facts["parted prefix"] = trace.false_hits
        facts["lingers"] = "same batch" in needs and 1 in wrong_widths
        if trace.fault and trace.error_map:
            facts |= _of_fault(trace, trace.fault, smallest) | _of_error_map(trace, trace.error_map)
    if needs & POOL_NEEDS:  # Once the pool is used, any context may be wrong.
        facts["first block"] = False
    return frozenset(filter(facts.get, facts))


# Per kind: what it cannot show without, and what else it would explain.
SIGNATURES: dict[str, tuple[set[str], set[str]]] = {
    "kernel-block-size": ({"split", "metadata units"}, {"second block"}),
    "kernel-block-stride": ({"split"}, {"first block"}),
    "padded-page-stride": ({"padding"}, {"first block", "second block"}),
    "layout-declaration": ({"undeclared layout"}, {"first block", "several heads"}),
    "layout-swap": ({"first block", "several heads"}, set()),
    "row-stride": ({"window", "company"}, {"same batch"}),
    "window-span": ({"window", "beyond window"}, {"decode", "in decode"}),
    # Pages are freed between steps, so a prompt loses one only if it takes several chunks.
    "early-free": ({"window", "beyond window", "company"}, {"same batch", "cache hit", "long prompt"}),
    "offset-wrap": ({"high ids"}, set()),
    "dirty-tail": ({"recycled", "nan"}, {"last block"}),
    "extra-page": ({"recycled", "at boundary"}, {"last block", "decode", "in decode"}),
    "padding-write": ({"last block"}, {"recycled", "high ids"}),
    "stale-table-tail": ({"company", "same batch"}, {"cache hit", "long prompt"}),
    "chunk-offset": ({"chunked"}, {"long prompt", "in prefill", "company", "same batch"}),
    "false-prefix-hit": ({"parted prefix"}, {"cache hit", "company", "same batch"}),
    "stale-rewind": ({"preemption"}, {"decode", "company", "same batch", "cache hit"}),
}
# What a tracer's check has to show as well.
TRACED_SIGNS = {
    "kernel-block-size": {"most steps"},
    "kernel-block-stride": {"most steps", "first block"},
    "padded-page-stride": {"most steps"},
    "layout-declaration": {"most steps"},
    "layout-swap": {"most steps", "first slot"},
    "window-span": {"window edge"},
    "extra-page": {"decode"},
    "stale-table-tail": {"lingers"},
    "chunk-offset": {"prefill"},
}
# Probes cannot show that damage lingers. A row is reused only after a request has left it.
PROBED_SIGNS = {"stale-table-tail": {"three requests"}}
# Signs that speak against every kind but these.
ONLY_OF: dict[str, set[str]] = {
    "some heads": set(),
    "some layers": set(),
    "other mistake": set(),
    "window edge": {"window-span"},
    "truncated": {"kernel-block-size"},
}


@dataclass(frozen=True)
class Suspect:
    kind: str
    evidence: tuple[str, ...]


def fitting_kinds(observed: set[str], traced: bool) -> tuple[Suspect, ...]:
    """Returns the kinds whose requirements hold, that explain every need, and that nothing speaks against.

    The kind that explains most comes first.
    """
    phrases = {name: f"it needs {phrase}" for name, phrase in NEEDS.items()} | SIGNS
    also_required = TRACED_SIGNS if traced else PROBED_SIGNS
    ranked = []
    for kind, (required, optional) in SIGNATURES.items():
        signs = also_required.get(kind, set())
        explained = observed & (required | optional)
        unexplained_needs = (observed - explained) & NEEDS.keys()
        is_ruled_out = any(sign in observed and kind not in kinds for sign, kinds in ONLY_OF.items())
        if required | signs <= observed and not unexplained_needs and not is_ruled_out:
            evidence = tuple(phrase for name, phrase in phrases.items() if name in explained | signs)
            ranked.append((len(explained), Suspect(kind, evidence)))
    ranked.sort(key=lambda each: -each[0])
    return tuple(suspect for _, suspect in ranked)
