"""Confirms, by the engine's own counters, which probed conditions really occurred."""

from collections.abc import Sequence

from harness.core.evidence import BEYOND_WINDOW, Condition, Geometry, ProbeBatchResult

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
    if count is None:
        return Condition(name, False, NO_COUNTER)
    return Condition(name, bool(count), f"{count} {unit}")


def _high_block_ids(highest: int | None, blocks: int | None) -> Condition:
    if highest is None or not blocks:
        return Condition("high block ids", False, NO_COUNTER)
    return Condition("high block ids", highest == blocks - 1, f"filled up to block {highest} of {blocks - 1}")


def confirm(start: dict[str, int], results: Sequence[ProbeBatchResult], geometry: Geometry) -> tuple[Condition, ...]:
    """Checks each of PROBED_CONDITIONS. `start` holds the counters from before the first batch."""
    readings = [start, *(result.counters for result in results)]

    def rise(counter: str, batch_prefix: str = "") -> int | None:
        if counter not in readings[-1]:
            return None
        total = 0
        for before, result in zip(readings, results, strict=False):
            if result.wave.name.startswith(batch_prefix):
                total += result.counters.get(counter, 0) - before.get(counter, 0)
        return total

    conditions = [_counted(name, rise(counter), unit) for name, (counter, unit) in COUNTED.items()]
    conditions += [
        _counted("prefixes that part inside a block", rise("cached_tokens", "prefixes"), "tokens from the cache"),
        _counted("repeated pass", rise("cached_tokens", "repeat"), "tokens from the cache"),
        _high_block_ids(readings[-1].get("highest_filled_block"), geometry.blocks),
    ]
    if geometry.lacks_window:
        conditions.append(Condition(BEYOND_WINDOW, False, "the model has no sliding window"))
    else:
        conditions.append(_counted(BEYOND_WINDOW, rise("decodes_beyond_window"), "steps"))
    return tuple(conditions)
