"""Which kinds of fault would explain what was observed."""

from dataclasses import dataclass

from harness.diagnose.search.locate import NEEDS, SIGNS

# Per kind: what it cannot show without, and what else it would explain.
SIGNATURES: dict[str, tuple[set[str], set[str]]] = {
    "kernel-block-size": ({"split"}, {"metadata units", "second block"}),
    "kernel-block-stride": ({"split"}, {"first block"}),
    "padded-page-stride": ({"padding"}, {"first block", "second block"}),
    "layout-declaration": ({"undeclared layout"}, {"first block", "several heads"}),
    "layout-swap": ({"first block", "several heads"}, set()),
    "row-stride": ({"window", "company"}, {"same batch"}),
    "window-span": ({"window", "beyond window"}, {"decode"}),
    "early-free": ({"window", "beyond window", "company"}, {"same batch"}),
    "offset-wrap": ({"high ids"}, set()),
    "dirty-tail": ({"recycled", "nan"}, {"last block"}),
    "extra-page": ({"recycled", "at boundary"}, {"last block", "decode"}),
    "padding-write": ({"last block"}, {"recycled", "high ids"}),
    "stale-table-tail": ({"company"}, {"same batch"}),
    "chunk-offset": ({"chunked"}, {"long prompt", "company", "same batch"}),
    "false-prefix-hit": ({"parted prefix"}, {"company", "same batch"}),
    "stale-rewind": ({"preemption"}, {"decode", "company", "same batch"}),
}


@dataclass(frozen=True)
class Suspect:
    kind: str
    evidence: tuple[str, ...]
    unexplained: tuple[str, ...]


def rank(observed: set[str]) -> tuple[Suspect, ...]:
    """Kinds whose requirements hold: those that leave the fewest needs unexplained first, then the most telling."""
    phrases = {name: f"it needs {phrase}" for name, phrase in NEEDS.items()} | SIGNS
    suspects = []
    for kind, (required, optional) in SIGNATURES.items():
        explained = observed & (required | optional)
        if required <= observed:
            evidence = tuple(phrase for name, phrase in phrases.items() if name in explained)
            unexplained = tuple(phrases[name] for name in NEEDS if name in observed - explained)
            suspects.append(Suspect(kind, evidence, unexplained))
    return tuple(sorted(suspects, key=lambda suspect: (len(suspect.unexplained), -len(suspect.evidence))))
