"""Which probed conditions really occurred, by the engine's own counters."""

from collections.abc import Sequence

from harness.core.evidence import Condition, Geometry, ProbeBatchResult

COUNTED = {
    "recycled pool": ("recycled_blocks", "blocks filled a second time"),
    "prompt ends on a block boundary": ("prefills_at_boundary", "prompts"),
    "decode crosses a block boundary": ("decodes_at_boundary", "steps"),
    "mixed batch": ("mixed_steps", "steps that prefilled and decoded"),
    "prompt beyond one chunk": ("later_chunks", "later chunks"),
    "preemption": ("preemptions", "preemptions"),
}
NO_COUNTER = "the server has no counter for it"


def _counted(name: str, count: int | None, unit: str) -> Condition:
    return Condition(name, bool(count), NO_COUNTER if count is None else f"{count} {unit}")


def confirm(start: dict[str, int], results: Sequence[ProbeBatchResult], geometry: Geometry) -> tuple[Condition, ...]:
    """`start` holds the counters from before the first wave."""
    history = [start, *(result.counters for result in results)]

    def rise(counter: str, wave: str = "") -> int | None:
        if counter not in history[-1]:
            return None
        steps = zip(results, history, strict=False)
        return sum(r.counters.get(counter, 0) - old.get(counter, 0) for r, old in steps if r.wave.name.startswith(wave))

    conditions = [_counted(name, rise(counter), unit) for name, (counter, unit) in COUNTED.items()]
    conditions += [
        _counted("prefixes that part inside a block", rise("cached_tokens", "prefixes"), "tokens from the cache"),
        _counted("repeated pass", rise("cached_tokens", "repeat"), "tokens from the cache"),
    ]
    highest = history[-1].get("highest_filled_block")
    if highest is None or not geometry.blocks:
        conditions.append(Condition("high block ids", False, NO_COUNTER))
    else:
        last = geometry.blocks - 1
        conditions.append(Condition("high block ids", highest == last, f"filled up to block {highest} of {last}"))
    if geometry.groups and not geometry.window_tokens:
        conditions.append(Condition("beyond the window", False, "the model has no sliding window"))
    else:
        conditions.append(_counted("beyond the window", rise("decodes_beyond_window"), "steps"))
    return tuple(conditions)
