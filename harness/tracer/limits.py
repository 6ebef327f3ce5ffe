"""Says what a server can take, which of its features are on, and how much of that a check uses."""

from dataclasses import dataclass, replace
from typing import Self

from harness.core.evidence import Geometry
from harness.core.trace import Options
from harness.kinds.tokens import BANK_SIZE
from harness.tracer.model.adapter import adaptable_layers
from harness.tracer.model.oracle import Tracer

COMMON_BLOCK_TOKENS = (16, 32, 64, 128)
MAX_OPEN_REQUESTS = 512  # Half of the usual limit on open files.
LOOKUP_TOKENS = 8  # For a drafting method that does not say how long a match it needs.
OPTIONS = tuple(vars(Options()))
# A pair hands over the cache of one request, and its prefill server is asked for no logprobs.
NOT_FOR_A_PAIR = ("n", "use_beam_search", "logprob_token_ids")
IDLE_S = 2.5


@dataclass(frozen=True)
class Limits:
    """Describes a server to the workload. None is a size that the server does not tell."""

    max_tokens: int
    stated_tokens: int | None = None  # The longest context that the server says it takes.
    max_requests: int = 64
    block_tokens: tuple[int, ...] = ()  # The scheduler's block, and then any smaller ones.
    match_tokens: int | None = None  # A hit may end at any multiple of this, where it is less than the block.
    chunk_tokens: int | None = None
    pool_tokens: int | None = None
    pool_requests: int | None = None  # How many short requests the pool holds.
    window: int | None = None
    of_layers: tuple[str, ...] = ()  # The conditions that only its kinds of layer have.
    top_logprobs: int = BANK_SIZE
    takes_token_ids: bool = True
    echoes: bool = True
    caches_prefixes: bool = True
    takes_salts: bool = True
    can_preempt: bool = False
    can_run_out: bool = True  # Of blocks, which makes it preempt by itself.
    # We started it, so it reports its steps, may be paused, and may be sent more requests than it runs.
    is_ours: bool = False
    follows_cues: bool = False  # Its scheduler times a round's requests, in the client's place.
    can_pause: bool = False
    can_sleep: bool = False  # And discard its cache.
    options: tuple[str, ...] = ()  # Those of a request that may be sent to it.
    combines_options: bool = True  # Otherwise only each option by itself is known to work.
    raw_logprobs: bool = True  # Its logprobs are the model's own, whatever a request does to the logits.

    draft_tokens: int = 0
    draft_model: bool = False  # The tracer's own makes the drafts.
    lookup_tokens: int = LOOKUP_TOKENS
    adapters: bool = False
    connector: str | None = None  # Its class.
    pair: bool = False  # A prefill server computes its prompts.
    can_lose_loads: bool = False  # A load can be made to fail, and is then computed again.
    cascade: bool = False
    graphs: str = "off"  # The mode of its CUDA graphs.
    graph_sizes: tuple[int, ...] = ()

    @classmethod
    def of(cls, geometry: Geometry, tracer: Tracer, preempt: bool | None = None) -> Self:
        """Reads them from what an engine really uses, whichever key or flag asked for it."""
        max_tokens = min(worker.max_model_tokens or tracer.spec.max_tokens for worker in geometry.workers)
        max_tokens = min(max_tokens, tracer.spec.max_tokens)  # Graphs may have been captured for longer contexts.
        block_tokens = _block_sizes(geometry)
        pool_tokens = pool_requests = None
        if geometry.blocks and block_tokens:
            blocks = geometry.blocks - 1  # vLLM holds back block 0.
            pool_tokens = blocks * block_tokens[0]
            pool_requests = max(blocks // len(geometry.groups), 1)
        can_run_out = preempt is not False
        if preempt is None:
            preempt = _survives_preemption(geometry)
        pair = geometry.role == "decode"
        return cls(
            max_tokens=max_tokens - _room_for_drafts(geometry, tracer),
            stated_tokens=max_tokens,
            max_requests=geometry.max_requests or cls.max_requests,
            block_tokens=block_tokens,
            match_tokens=geometry.match_tokens,
            chunk_tokens=geometry.chunk_tokens,
            pool_tokens=pool_tokens,
            pool_requests=pool_requests,
            window=tracer.spec.window,
            of_layers=tracer.condition_names,
            caches_prefixes=geometry.prefix_caching is not False,
            can_preempt=preempt,
            can_run_out=can_run_out,
            is_ours=True,
            follows_cues=bool(geometry.follows_cues) and not pair,
            can_pause=bool(geometry.follows_cues) and not pair,
            can_sleep=bool(geometry.can_sleep and preempt) and geometry.kv_connector == "off",
            options=_options_of(geometry),
            draft_tokens=geometry.draft_tokens or 0,
            draft_model=bool(tracer.draft),
            lookup_tokens=geometry.lookup_tokens or LOOKUP_TOKENS,
            adapters=bool(geometry.max_loras and adaptable_layers(tracer)),
            connector=None if geometry.kv_connector == "off" else geometry.kv_connector,
            pair=pair,
            can_lose_loads=pair and bool(geometry.recomputes_failed_loads),
            cascade=bool(geometry.cascade_attention),
            graphs=geometry.cuda_graphs or "off",
            graph_sizes=tuple(sorted(geometry.graph_sizes)),
        )

    @property
    def widest(self) -> int:
        return min(filter(None, (self.max_requests, self.pool_requests, self.chunk_tokens, MAX_OPEN_REQUESTS)))

    @property
    def block(self) -> int:
        return (self.block_tokens or COMMON_BLOCK_TOKENS)[0]

    @property
    def graphs_of_prefills(self) -> bool:
        return self.graphs not in ("off", "full_decode_only")


def _options_of(geometry: Geometry) -> tuple[str, ...]:
    if geometry.follows_cues is None:  # Nothing is known of an engine whose worker cannot even tell that.
        return ()
    left_out = set(NOT_FOR_A_PAIR if geometry.role == "decode" else ())
    if geometry.draft_tokens:  # vLLM 0.30 takes such a request, and then fails it at its first step with drafts.
        left_out.add("logprob_token_ids")
    return tuple(name for name in OPTIONS if name not in left_out)


def _block_sizes(geometry: Geometry) -> tuple[int, ...]:
    """Lists the tokens under one block id, which spans all ranks of dcp, in a rank's block and in a kernel's."""
    if not geometry.block_tokens:
        return ()
    sizes = [geometry.block_tokens * (geometry.dcp or 1), geometry.block_tokens]
    if geometry.attention and geometry.attention.kernel_block_tokens:
        sizes.append(geometry.attention.kernel_block_tokens)
    return tuple(dict.fromkeys(sizes))


def _room_for_drafts(geometry: Geometry, tracer: Tracer) -> int:
    """Says how far to stay from the longest context, near which the V1 runner skips its draft model for a whole batch.

    That leaves holes in every request's draft cache. Two steps' drafts may be in flight when a third's are made.
    """
    if tracer.draft and geometry.runner == "v1":
        return 3 * (geometry.draft_tokens or 0) + 1
    return 0


def _survives_preemption(geometry: Geometry) -> bool:
    """Says no for vLLM 0.30's offloading, which fails an assertion if it loads a preempted request's blocks."""
    return geometry.kv_connector != "OffloadingConnector" or not str(geometry.vllm_version).startswith("0.30.")


@dataclass(frozen=True)
class Effort:
    """Sizes a workload. Costs count prompt tokens, so that a slow machine checks as much as a fast one."""

    drawn_cost: float = 26_000  # Of the rounds that are drawn for what has not yet occurred.
    echo_cost: float = 4
    decode_cost: float = 12
    step_cost: float = 60
    decode_steps: int = 12  # The usual length of an answer.
    long_decode_steps: int = 280
    fill_prompt_tokens: int = 320
    abandoned_chunks: int = 10  # Of prompts that wait to be prefilled when all of them are cancelled.
    idle_s: float = 0.0

    def scaled(self, factor: float) -> "Effort":
        """Scales the drawn rounds. Below 1 it also shortens the answers, abandons fewer prompts and never idles."""

        def shrunk(size: int, least: int) -> int:
            return min(max(round(size * factor), least), size)

        return replace(
            self,
            drawn_cost=self.drawn_cost * factor,
            decode_steps=shrunk(self.decode_steps, 4),
            long_decode_steps=shrunk(self.long_decode_steps, 40),
            idle_s=self.idle_s * (factor >= 1),
            abandoned_chunks=shrunk(self.abandoned_chunks, 3),
        )
