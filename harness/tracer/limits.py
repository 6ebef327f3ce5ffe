"""What a server can take, and how much of that a check uses."""

from dataclasses import dataclass, replace

from harness.kinds.tokens import BANK_SIZE

COMMON_BLOCK_TOKENS = (16, 32, 64, 128)
MAX_OPEN_REQUESTS = 512  # Half of the usual limit on open files.


@dataclass(frozen=True)
class Limits:
    """None is a size that the server does not tell. `block_tokens` is the manager's block, then the kernel's."""

    max_tokens: int
    max_requests: int = 64
    block_tokens: tuple[int, ...] = ()
    chunk_tokens: int | None = None
    pool_tokens: int | None = None
    pool_requests: int | None = None  # How many short requests the pool holds.
    window: int | None = None
    top_logprobs: int = BANK_SIZE
    takes_token_ids: bool = True
    echoes: bool = True
    caches_prefixes: bool = True
    takes_salts: bool = True
    can_preempt: bool = False
    queues: bool = True  # Otherwise it is never sent more than `max_requests` at once.

    @property
    def widest(self) -> int:
        return min(filter(None, (self.max_requests, self.pool_requests, self.chunk_tokens, MAX_OPEN_REQUESTS)))

    @property
    def block(self) -> int:
        return (self.block_tokens or COMMON_BLOCK_TOKENS)[0]


@dataclass(frozen=True)
class Effort:
    """Costs are counted in prompt tokens, never in seconds, so that a slow machine checks as much as a fast one."""

    drawn_cost: float = 26_000  # Of the rounds that are drawn for what has not yet occurred.
    echo_cost: float = 4
    decode_cost: float = 12
    step_cost: float = 60
    decode_steps: int = 12  # The usual length of an answer.
    long_decode_steps: int = 280
    max_lap_tokens: int = 8_000_000
    lap_prompt_tokens: int = 320
    abandoned_chunks: int = 10  # Of prompts that wait to be prefilled when all of them are cancelled.

    def scaled(self, factor: float) -> "Effort":
        """Below 1, the fixed rounds shrink too: their answers get shorter, and fewer prompts are abandoned."""

        def shrunk(size: int, least: int) -> int:
            return min(max(round(size * factor), least), size)

        return replace(
            self,
            drawn_cost=self.drawn_cost * factor,
            decode_steps=shrunk(self.decode_steps, 4),
            long_decode_steps=shrunk(self.long_decode_steps, 40),
            abandoned_chunks=shrunk(self.abandoned_chunks, 3),
        )
