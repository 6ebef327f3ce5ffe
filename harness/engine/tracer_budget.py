"""How large a tracer and its workload are, by what computes them."""

from dataclasses import dataclass, replace

from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.engine.interpreted import interprets_model, interprets_runner
from harness.kinds.base import ModelLayers
from harness.plugin import settings
from harness.tracer.limits import IDLE_S, Effort
from harness.tracer.mirror import FULL, INTERPRETED, ON_CPU, Size

CPU_POOL_TOKENS = 16_640  # Past 1,024 blocks of 16, and quick to fill.
CPU_POOL_BLOCKS = 280  # For a batch of 256, vLLM's default limit, and a prefix that some of them share.

INTERPRETED_EFFORT = Effort(
    drawn_cost=2400,
    echo_cost=1,
    step_cost=4,
    decode_steps=3,
    long_decode_steps=40,
    fill_prompt_tokens=64,
    abandoned_chunks=0,
    idle_s=IDLE_S,
)
INTERPRETED_RUNNER_EFFORT = Effort(drawn_cost=12_000, decode_steps=8, long_decode_steps=140, idle_s=IDLE_S)


@dataclass(frozen=True)
class CellBudget:
    """None leaves it to the engine. A pool holds `pool_tokens` and `pool_blocks`, and the longest context with room."""

    size: Size
    effort: Effort = Effort(idle_s=IDLE_S)  # noqa: RUF009
    max_requests: int | None = None
    pool_tokens: int | None = None
    pool_blocks: int = 0


def block_size_of(command: ServeCommand) -> int:
    """0 if the command names none."""
    text = flag_value(settings_of(command), "--block-size") or ""
    return int(text) if text.isdecimal() else 0


def budget_for(command: ServeCommand, model: ModelLayers, layers: int) -> CellBudget:
    if command.env.get(settings.PLATFORM) != "cpu":
        return CellBudget(replace(FULL, layers=layers))
    if interprets_model(command):
        needs = [layer.on_cpu(speculates=False) for layer in model.layers]
        pool_tokens = max(each.pool_tokens for each in needs)
        tokens = max(each.max_tokens for each in needs)
        tokens = max(tokens, 2 * block_size_of(command) + 32)  # A context has to reach a third block.
        size = replace(INTERPRETED, layers=-(-layers // 2), max_tokens=tokens)
        return CellBudget(size, INTERPRETED_EFFORT, max_requests=16, pool_tokens=pool_tokens, pool_blocks=24)
    size = replace(ON_CPU, layers=layers)
    if interprets_runner(command):
        return CellBudget(size, INTERPRETED_RUNNER_EFFORT, 64, pool_tokens=4096, pool_blocks=80)
    return CellBudget(size, pool_tokens=CPU_POOL_TOKENS, pool_blocks=CPU_POOL_BLOCKS)
