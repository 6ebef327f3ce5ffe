"""Names the kinds of fault that would explain what was found."""

from dataclasses import dataclass

from harness.diagnose.search.experiments import NEEDS
from harness.diagnose.search.signs import SIGNS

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
