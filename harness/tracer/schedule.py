"""What the scheduler really did with each request, from the steps that it handed the worker."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.core.evidence import Geometry
from harness.core.trace import TracerRequest
from harness.tracer import conditions as c
from harness.tracer.limits import Limits

HIGH_SHARE = 0.9


@dataclass(frozen=True)
class Piece:
    """One request's share of one step: the tokens from `start` up to `end`, and its block table at the time."""

    start: int
    end: int
    conditions: frozenset[str]
    width: int
    tables: tuple[tuple[int, ...], ...]


@dataclass
class _Running:
    tables: tuple[tuple[int, ...], ...] = ()
    lasting: set[str] = field(default_factory=set)
    hit_blocks: set[int] = field(default_factory=set)
    pieces: list[Piece] = field(default_factory=list)


def context_conditions(tokens: int, limits: Limits) -> set[str]:
    conditions = {c.band(c.CONTEXTS, tokens)}
    if tokens == 1:
        conditions.add(c.ONE_TOKEN)
    if tokens >= limits.max_tokens - 1:
        conditions.add(c.LONGEST)
    if limits.window and tokens > limits.window:
        conditions.add(c.BEYOND_WINDOW)
    return conditions


class Schedule:
    """Follows one engine's pool from its first request on."""

    def __init__(self, limits: Limits, geometry: Geometry) -> None:
        self.limits = limits
        self.blocks = geometry.blocks or 0
        self.block_tokens = [group.block_tokens or limits.block for group in geometry.groups]
        self.used_blocks: set[int] = set()
        self.cancelled_blocks: set[int] = set()

    @property
    def went_round(self) -> bool:
        return self.blocks - 1 in self.used_blocks

    def read(self, steps: Sequence[Any], requests: Sequence[TracerRequest], round_name: str) -> list[list[Piece]]:
        """Each request's pieces. A step is a list of (request name, computed, scheduled, admitted, new blocks)."""
        running: dict[int, _Running] = defaultdict(_Running)
        last_width = 0
        request_name = re.compile(rf"{round_name}x(\d+)")
        for step in steps:
            rows: list[Any] = [(int(name[1]), *row[1:]) for row in step if (name := request_name.search(row[0]))]
            for index, computed, _, admitted, new_blocks in rows:
                self._take_blocks(running[index], computed, admitted, new_blocks)
            works = [self._work(running[row[0]], requests[row[0]], row[1], row[3]) for row in rows]
            of_batch = self._batch_conditions(works, last_width)
            readers = Counter(table[0] for index, *_ in rows for table in running[index].tables[:1] if table)
            for (index, computed, scheduled, *_), work in zip(rows, works, strict=True):
                state = running[index]
                conditions = of_batch | state.lasting | self._own_conditions(work, computed, scheduled)
                first_table = state.tables[0] if state.tables else ()
                if first_table and first_table[0] and readers[first_table[0]] > 1:
                    conditions.add(c.SHARED)
                state.pieces.append(
                    Piece(computed, computed + scheduled, frozenset(conditions), len(rows), state.tables)
                )
            last_width = len(rows)
        for index, state in running.items():
            if requests[index].cancel_after:
                self.cancelled_blocks.update(*state.tables)
        return [running[index].pieces for index in range(len(requests))]

    def _take_blocks(self, state: _Running, computed: int, admitted: bool, new_blocks: list[list[int]]) -> None:
        if admitted:
            state.lasting = {c.PREEMPTED} if state.pieces else set()
            state.tables = ((),) * len(new_blocks)
        if not any(new_blocks):
            return
        state.tables = tuple((*table, *blocks) for table, blocks in zip(state.tables, new_blocks, strict=True))
        for blocks, block_tokens in zip(new_blocks, self.block_tokens, strict=False):
            hits = computed // block_tokens if admitted else 0
            fresh = set(blocks[hits:]) - {0}  # Block 0 is a placeholder.
            if fresh & self.used_blocks:
                state.lasting.add(c.RECYCLED)
            if fresh & self.cancelled_blocks:
                state.lasting.add(c.AFTER_CANCEL)
            if max(blocks, default=0) >= HIGH_SHARE * self.blocks:
                state.lasting.add(c.HIGH_IDS)
            if self.blocks - 1 in blocks:
                state.lasting.add(c.LAST_BLOCK)
            self.used_blocks |= fresh
            self.cancelled_blocks -= fresh

    def _work(self, state: _Running, request: TracerRequest, computed: int, admitted: bool) -> str:
        if admitted:
            return c.AFTER_HIT if computed else c.FIRST_CHUNK
        return c.DECODE if computed >= len(request.prompt) else c.LATER_CHUNK

    def _batch_conditions(self, works: list[str], last_width: int) -> set[str]:
        width = len(works)
        prefills = width - works.count(c.DECODE)
        holds = {
            c.band(c.WIDTHS, width): True,
            c.MIXED: 0 < prefills < width,
            c.SEVERAL_PREFILLS: prefills > 1,
            c.WIDEST: width >= self.limits.widest,
            c.GROWING: 0 < last_width < width,
            c.SHRINKING: width < last_width,
        }
        return {condition for condition, true in holds.items() if true}

    def _own_conditions(self, work: str, computed: int, scheduled: int) -> set[str]:
        block = self.limits.block
        prefill = work != c.DECODE
        holds = {
            work: True,
            c.BLOCK_END: (computed + scheduled) % block == 0,
            c.BLOCK_START: (computed + scheduled) % block == 1,
            c.ONE_TOKEN_CHUNK: prefill and scheduled == 1,
            c.FULL_CHUNK: prefill and scheduled == self.limits.chunk_tokens,
            c.UNALIGNED_CHUNK: prefill and computed % block > 0,
        }
        return {condition for condition, true in holds.items() if true}
