"""Works out what the scheduler really did with each request, from the steps that the worker recorded."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.core.evidence import Geometry
from harness.core.trace import Round, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.limits import Limits

HIGH_SHARE = 0.9
LATER_CHOICE = re.compile(r"[1-9]\d*_")  # With `n`, vLLM numbers a request's choices. Only the first is followed.

Step = dict[str, Any]  # As plugin/steps.py records it.


@dataclass(frozen=True)
class Piece:
    """Holds one request's share of one step: the tokens from `start` up to `end`, and its block tables."""

    start: int
    end: int
    conditions: frozenset[str]
    width: int
    tables: tuple[tuple[int, ...], ...]
    sampled: int = 0  # So many of its last positions gave a token.
    drafts: tuple[int, ...] = ()  # Those that it verified, if a draft model made them in the step before.


class Row(NamedTuple):
    """Holds one request in one step, as the worker recorded it."""

    name: str
    computed: int
    scheduled: int
    admitted: bool
    new_blocks: list[list[int]]
    drafts: int
    adapter: str | None


@dataclass
class _Running:
    request: TracerRequest
    sequence: tuple[int, ...]  # The prompt and the answer.
    adapter: str | None = None
    accepted: int = 0  # Of its last step's drafts.
    tables: tuple[tuple[int, ...], ...] = ()
    lasting: set[str] = field(default_factory=set)  # These hold until it ends or is preempted.
    pieces: list[Piece] = field(default_factory=list)


def _own_rows(step: Step, round_name: str) -> Iterator[tuple[int, Row]]:
    """Yields the step's rows that belong to this round, each with its request's index."""
    for row in map(Row._make, step["rows"]):
        name = re.search(rf"{round_name}x(\d+)", row.name)
        if name and not LATER_CHOICE.match(row.name):
            yield int(name[1]), row


def first_hits(steps: Sequence[Step], round_name: str) -> dict[int, int]:
    """Returns, by request, how many tokens it took from the cache when it was first admitted."""
    hits: dict[int, int] = {}
    for step in steps:
        for index, row in _own_rows(step, round_name):
            hits.setdefault(index, row.computed)
    return hits


class Schedule:
    """Follows one engine's pool from its first request on."""

    def __init__(self, limits: Limits, geometry: Geometry) -> None:
        self.limits = limits
        self.last_block = (geometry.blocks or 0) - 1
        self.block_tokens = [(group.block_tokens or limits.block) * (geometry.dcp or 1) for group in geometry.groups]
        self.paging_group = geometry.groups.index(geometry.attention) if geometry.attention else 0
        self.used_blocks: set[int] = set()
        self.cancelled_blocks: set[int] = set()
        self.interrupted_prompts: set[int] = set()  # By their hashes, until they return.
        self.contents: dict[int, int] = {}  # A hash of what each block was last handed out for.

    def used_last_block(self) -> bool:
        return self.last_block in self.used_blocks

    def through_last_block(self, sequence: tuple[int, ...], pieces: Sequence[Piece]) -> tuple[int, ...]:
        """Returns the tokens up to the end of the pool's last block, if this sequence has filled that."""
        if not pieces:
            return ()
        for table, block_tokens in zip(pieces[-1].tables, self.block_tokens, strict=False):
            if self.last_block in table:
                end = (table.index(self.last_block) + 1) * block_tokens
                if end < len(sequence):
                    return sequence[:end]
        return ()

    def read(
        self, steps: Sequence[Step], drawn: Round, answers: Sequence[tuple[int, ...]], round_name: str
    ) -> list[list[Piece]]:
        """Returns each request's pieces."""
        running = []
        for request, answer in zip(drawn.requests, answers, strict=True):
            running.append(_Running(request, request.prompt + answer))
        if drawn.reset_before:
            self.contents.clear()
        drafted: dict[str, list[int]] = {}
        for step in steps:
            self._read_step(step, [(running[index], row) for index, row in _own_rows(step, round_name)], drafted)
            drafted = step.get("drafted", {})

        for state in running:
            request = state.request
            is_interrupted = state.pieces and state.pieces[-1].end < len(request.prompt)
            if is_interrupted:
                self.interrupted_prompts.add(hash(request.prompt))
            if request.cancel_after or is_interrupted:
                self.cancelled_blocks.update(*state.tables)
        return [state.pieces for state in running]

    def _read_step(self, step: Step, batch: list[tuple[_Running, Row]], drafted: dict[str, list[int]]) -> None:
        for state, row in batch:
            if row.admitted:
                self._admit(state, row)
            if any(row.new_blocks):
                self._take_blocks(state, row)
        width = len(step["rows"])
        of_batch = self._batch_conditions(batch, width) | self._graph_conditions(step)
        readers = Counter(state.tables[self.paging_group][:1] for state, _ in batch if state.tables)

        for state, row in batch:
            # A scheduler that runs ahead counts on drafts that have since been rejected.
            start = row.computed
            if state.pieces and not row.admitted:
                start = min(start, state.pieces[-1].end)
            conditions = of_batch | state.lasting | self._own_conditions(state, row, start, width)
            if c.SHRINKING in conditions and conditions & {c.FULL_GRAPH, c.PIECEWISE_GRAPH}:
                conditions.add(c.SHRINKING_IN_GRAPH)
            first_block = state.tables[self.paging_group][:1] if state.tables else ()
            if any(first_block) and readers[first_block] > 1:
                conditions.add(c.SHARED)
                if readers[first_block] == width:
                    conditions.add(c.ONE_PREFIX)

            end = start + row.scheduled
            sampled = step["sampled"].get(row.name, 0)
            conditions |= self._draft_conditions(state, row.drafts, sampled, end)
            state.accepted = 0
            if row.drafts and sampled:
                state.accepted = sampled - 1
                end -= row.drafts - state.accepted  # The positions of rejected drafts are computed again.
            drafts = () if row.admitted else tuple(drafted.get(row.name, ())[: row.drafts])
            state.pieces.append(Piece(start, end, frozenset(conditions), width, state.tables, sampled, drafts))

    def _admit(self, state: _Running, row: Row) -> None:
        request = state.request
        holds = {
            c.PREEMPTED: state.pieces,
            c.INTERRUPTED: hash(request.prompt) in self.interrupted_prompts,
            c.RECOMPUTED: request.transit == "lose" and row.computed < len(request.prompt) - 1,
        }
        self.interrupted_prompts.discard(hash(request.prompt))
        state.lasting = set(c.holding(holds))
        state.tables = ((),) * len(row.new_blocks)
        state.adapter = state.adapter or row.adapter

    def _take_blocks(self, state: _Running, row: Row) -> None:
        state.tables = tuple((*table, *blocks) for table, blocks in zip(state.tables, row.new_blocks, strict=True))
        hit_tokens = row.computed if row.admitted else 0
        for blocks, block_tokens in zip(row.new_blocks, self.block_tokens, strict=False):
            fresh = set(blocks[hit_tokens // block_tokens :]) - {0}  # Block 0 is a placeholder.
            if self.limits.pair:  # Loaded blocks look like hits, and are fresh too.
                self.used_blocks.update(blocks[: hit_tokens // block_tokens])
            holds = {
                c.RECYCLED: fresh & self.used_blocks,
                c.AFTER_CANCEL: fresh & self.cancelled_blocks,
                c.HIGH_IDS: max(blocks, default=0) >= HIGH_SHARE * self.last_block,
                c.LAST_BLOCK: self.last_block in blocks,
            }
            state.lasting.update(c.holding(holds))
            self.used_blocks |= fresh
            self.cancelled_blocks -= fresh
        if self.limits.connector:
            self._note_contents(state, len(row.new_blocks[self.paging_group]), hit_tokens)

    def _note_contents(self, state: _Running, new_blocks: int, hit_tokens: int) -> None:
        """Notes what the new blocks hold. A hit in a block that held something else was loaded from outside."""
        request = state.request
        block_tokens = self.limits.block
        table = state.tables[self.paging_group]
        loaded = []
        for place in range(len(table) - new_blocks, len(table)):
            start = place * block_tokens
            content = hash((request.salt, request.adapter, place, state.sequence[start : start + block_tokens]))
            if table[place] and start < hit_tokens:
                loaded.append(self.contents.get(table[place]) != content)
            self.contents[table[place]] = content
        if not self.limits.pair and hit_tokens % block_tokens:  # That block may be a copy of a cached one.
            del loaded[-1:]
        if any(loaded):
            window = self.limits.window
            holds = {c.LOADED: True, c.LOADED_AFTER_HIT: not loaded[0], c.LOADED_WINDOW: window and hit_tokens > window}
            state.lasting.update(c.holding(holds))

    def _batch_conditions(self, batch: list[tuple[_Running, Row]], width: int) -> set[str]:
        prefills = sum(_work(state, row) != c.DECODE for state, row in batch)
        adapters = {state.adapter for state, _ in batch}  # None is the base model.
        holds = {
            c.band(c.WIDTHS, width): True,
            c.MIXED: 0 < prefills < len(batch),
            c.SEVERAL_PREFILLS: prefills > 1,
            c.WIDEST: width >= self.limits.widest,
            c.SEVERAL_ADAPTERS: len(adapters - {None}) > 1,
            c.ADAPTER_AND_BASE: len(adapters) > 1 and None in adapters,
        }
        return set(c.holding(holds))

    def _graph_conditions(self, step: Step) -> set[str]:
        if self.limits.graphs == "off":
            return set()
        mode, size = step["graph"] or ("none", 0)
        if mode == "none":
            return {c.EAGER}
        tokens = sum(Row._make(row).scheduled for row in step["rows"])
        holds = {
            c.graph_of(size): True,
            c.FULL_GRAPH: mode == "full",
            c.PIECEWISE_GRAPH: mode == "piecewise",
            c.PADDED: size > tokens,
        }
        return set(c.holding(holds))

    def _own_conditions(self, state: _Running, row: Row, start: int, width: int) -> set[str]:
        """Compares the width with that of the request's own last step, since a pipeline alternates batches."""
        block = self.limits.block
        work = _work(state, row)
        is_prefill = work != c.DECODE
        last_width = state.pieces[-1].width if state.pieces else width
        holds = {
            work: True,
            c.GROWING: width > last_width,
            c.SHRINKING: width < last_width,
            c.BLOCK_END: (start + row.scheduled) % block == 0,
            c.BLOCK_START: (start + row.scheduled) % block == 1,
            c.ONE_TOKEN_CHUNK: is_prefill and row.scheduled == 1,
            c.FULL_CHUNK: is_prefill and row.scheduled == self.limits.chunk_tokens,
            c.UNALIGNED_CHUNK: is_prefill and start % block,
            c.ADAPTER: state.adapter,
            c.ADAPTER_HIT: state.adapter and work == c.AFTER_HIT,
        }
        return set(c.holding(holds))

    def _draft_conditions(self, state: _Running, drafts: int, sampled: int, end: int) -> set[str]:
        """Reads what became of the drafts from the tokens sampled: one, and one more for each accepted draft."""
        block = self.limits.block
        holds = {
            c.DRAFTS: drafts,
            c.ACCEPTED: drafts and sampled > 1,
            c.ALL_ACCEPTED: drafts and sampled > drafts,
            c.SOME_ACCEPTED: 1 < sampled <= drafts,
            c.ALL_REJECTED: drafts and sampled == 1,
            c.DRAFTS_AFTER_ACCEPTED: drafts and state.accepted,
            c.PLAIN_AFTER_ACCEPTED: state.accepted and not drafts,
            c.DRAFTS_ACROSS_BLOCKS: (end - drafts - 1) // block < (end - 1) // block,
        }
        return set(c.holding(holds))


def _work(state: _Running, row: Row) -> str:
    if row.admitted:
        return c.AFTER_HIT if row.computed else c.FIRST_CHUNK
    return c.DECODE if row.computed >= len(state.request.prompt) else c.LATER_CHUNK
