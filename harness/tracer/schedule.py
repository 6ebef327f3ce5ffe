"""What the scheduler really did with each request, from the steps that it handed the worker."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.core.evidence import Geometry
from harness.core.trace import Round, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.feature_steps import PoolContents, accepted_drafts, adapter_conditions, draft_conditions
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


class _Row(NamedTuple):
    """One request in one step, as the worker recorded it. `request` is its place in the round."""

    request: int
    computed: int
    scheduled: int
    admitted: bool
    new_blocks: list[list[int]]
    drafts: Sequence[int] = ()
    adapter: str | None = None


@dataclass
class _Running:
    request: TracerRequest
    sequence: tuple[int, ...]  # The prompt and the answer.
    adapter: str | None = None
    accepted: int | None = None  # Of its last step's drafts.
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

    def __init__(self, limits: Limits, geometry: Geometry, has_connector: bool = False) -> None:
        self.limits = limits
        self.blocks = geometry.blocks or 0
        self.block_tokens = [group.block_tokens or limits.block for group in geometry.groups]
        self.used_blocks: set[int] = set()
        self.cancelled_blocks: set[int] = set()
        self.interrupted_prompts: set[tuple[int, ...]] = set()
        self.paging_group = geometry.groups.index(geometry.attention) if geometry.attention else 0
        self.pool = PoolContents(limits.block) if has_connector else None

    @property
    def went_round(self) -> bool:
        return self.blocks - 1 in self.used_blocks

    def through_last_block(self, sequence: Sequence[int], pieces: Sequence[Piece]) -> tuple[int, ...]:
        """The tokens up to the end of the pool's last block, if this sequence has filled that."""
        for table, block_tokens in zip(pieces[-1].tables if pieces else (), self.block_tokens, strict=False):
            if self.blocks - 1 in table:
                end = (table.index(self.blocks - 1) + 1) * block_tokens
                return tuple(sequence[:end]) if end < len(sequence) else ()
        return ()

    def read(
        self, steps: Sequence[Any], drawn: Round, answers: Sequence[Sequence[int]], round_name: str
    ) -> list[list[Piece]]:
        """Each request's pieces. A step is a list of rows, each with the request's name and then the rest of a _Row."""
        running = [
            _Running(request, (*request.prompt, *answer))
            for request, answer in zip(drawn.requests, answers, strict=True)
        ]
        if self.pool and drawn.reset_before:
            self.pool.contents.clear()
        last_width = 0
        request_name = re.compile(rf"{round_name}x(\d+)")
        for step in steps:
            rows = [_Row(int(name[1]), *row[1:]) for row in step if (name := request_name.search(row[0]))]
            self._read_step(rows, [running[row.request] for row in rows], last_width)
            last_width = len(rows)
        for state in running:
            is_interrupted = bool(state.pieces) and state.pieces[-1].end < len(state.request.prompt)
            if is_interrupted:
                self.interrupted_prompts.add(state.request.prompt)
            if state.request.cancel_after or is_interrupted:
                self.cancelled_blocks.update(*state.tables)
        return [state.pieces for state in running]

    def _read_step(self, rows: list[_Row], states: list[_Running], last_width: int) -> None:
        works = []
        for row, state in zip(rows, states, strict=True):
            self._take_blocks(state, row.computed, row.admitted, row.new_blocks)
            self._follow_contents(state, row)
            state.adapter = state.adapter or row.adapter
            works.append(self._work(state.request, row.computed, row.admitted))
        of_batch = self._batch_conditions(works, last_width)
        readers = Counter(table[0] for state in states for table in state.tables[:1] if table)
        adapters = {state.adapter for state in states}

        for row, state, work in zip(rows, states, works, strict=True):
            conditions = of_batch | state.lasting | self._own_conditions(work, row.computed, row.scheduled)
            first_table = state.tables[0] if state.tables else ()
            if first_table and first_table[0] and readers[first_table[0]] > 1:
                conditions.add(c.SHARED)
                if readers[first_table[0]] == len(rows):
                    conditions.add(c.ONE_PREFIX)
            conditions |= adapter_conditions(state.adapter, adapters, work)

            end = row.computed + row.scheduled
            first_draft = end - len(row.drafts)
            accepted = accepted_drafts(row.drafts, state.sequence[first_draft:end])
            ends_a_block = (first_draft - 1) // self.limits.block < (end - 1) // self.limits.block
            conditions |= draft_conditions(len(row.drafts), accepted, state.accepted, ends_a_block)
            state.accepted = accepted
            if accepted is not None:  # The positions of rejected drafts are computed again.
                end = first_draft + accepted
            state.pieces.append(Piece(row.computed, end, frozenset(conditions), len(rows), state.tables))

    def _follow_contents(self, state: _Running, row: _Row) -> None:
        if self.pool and any(row.new_blocks):
            table = state.tables[self.paging_group]
            first_new = len(table) - len(row.new_blocks[self.paging_group])
            hit_tokens = row.computed if row.admitted else 0
            state.lasting |= self.pool.hand_out(state.request, state.sequence, table, first_new, hit_tokens)

    def _take_blocks(self, state: _Running, computed: int, admitted: bool, new_blocks: list[list[int]]) -> None:
        if admitted:
            state.lasting = {c.PREEMPTED} if state.pieces else set()
            if state.request.prompt in self.interrupted_prompts:
                state.lasting.add(c.INTERRUPTED)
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

    def _work(self, request: TracerRequest, computed: int, admitted: bool) -> str:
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
