"""Says which of vLLM's code is mutated, and draws samples of cosmic-ray's mutants of it."""

import ast
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.operators.provider import OperatorProvider

# Under the `vllm` package. They were chosen before any mutant had run.
FILES = {
    "block pool": ("v1/core/block_pool.py", "v1/core/kv_cache_utils.py"),
    "cache managers": (
        "v1/core/kv_cache_manager.py",
        "v1/core/kv_cache_coordinator.py",
        "v1/core/single_type_kv_cache_manager.py",
    ),
    "scheduler": ("v1/core/sched/scheduler.py", "v1/core/sched/async_scheduler.py"),
    "block tables": ("v1/worker/block_table.py", "v1/worker/gpu/block_table.py"),
    "input batch": ("v1/worker/gpu_input_batch.py", "v1/worker/gpu/input_batch.py"),
    "metadata builders": (
        "v1/attention/backends/utils.py",
        "v1/attention/backends/triton_attn.py",
        "v1/attention/backends/gdn_attn.py",
        "v1/attention/backends/mamba_attn.py",
        "v1/attention/backends/mamba2_attn.py",
    ),
    "Triton kernels": (
        "v1/attention/ops/triton_unified_attention.py",
        "v1/attention/ops/triton_attention_helpers.py",
        "v1/attention/ops/triton_reshape_and_cache_flash.py",
    ),
}
# Of this file only the blocks, their free list and their hashes belong to the pool. The rest sizes it.
ONLY = {
    "v1/core/kv_cache_utils.py": (
        *("KVCacheBlock", "FreeKVCacheBlockQueue", "BlockHashListWithBlockSize", "resolve_block_hashes"),
        *("make_block_hash_with_group_id", "get_block_hash", "get_group_id", "hash_block_tokens"),
        *("generate_block_hash_extra_keys", "_gen_lora_extra_hash_keys", "_gen_mm_extra_hash_keys"),
        *("_gen_prompt_embeds_extra_hash_keys", "get_request_block_hasher"),
    )
}


def _swaps(kind: str, *names: str) -> list[str]:
    return [f"Replace{kind}Operator_{old}_{new}" for old, new in permutations(names, 2)]


# Its swaps across families, such as `+` for `>>` or `<` for `is`, are no slips that a person makes.
OPERATORS = (
    *_swaps("Binary", "Add", "Sub", "Mul", "FloorDiv", "Mod"),
    *_swaps("Binary", "Mul", "Div"),
    *_swaps("Binary", "BitAnd", "BitOr"),
    *_swaps("Comparison", "Eq", "NotEq", "Lt", "LtE", "Gt", "GtE"),
    *_swaps("Comparison", "Is", "IsNot"),
    *(f"ReplaceUnaryOperator_Delete_{name}" for name in ("USub", "Invert", "Not")),
    *("AddNot", "ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceAndWithOr", "ReplaceOrWithAnd"),
    *("ReplaceBreakWithContinue", "ReplaceContinueWithBreak", "NumberReplacer", "ZeroIterationForLoop"),
)


@dataclass(frozen=True)
class Mutant:
    """Puts `new` in the place of `old`, at a character `offset` of the file."""

    file: str
    statement: int  # The first line of the statement that holds it.
    offset: int
    old: str
    new: str
    name: str


def _is_left_out(statement: ast.stmt) -> bool:
    """Leaves out asserts, errors, logging and whatever compiles to nothing."""
    match statement:
        case ast.Assert() | ast.Raise() | ast.Global() | ast.Nonlocal() | ast.FunctionDef():
            return True
        case ast.AnnAssign(value=None) | ast.Expr(value=ast.Constant()):
            return True
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="logger")))):
            return True
    return False


def statements(file: str, source: str) -> dict[int, int]:
    """Maps each line that counts to the first line of its statement. Only the bodies of functions count."""
    first_lines = {}
    for top in ast.parse(source).body:
        if file in ONLY and getattr(top, "name", None) not in ONLY[file]:
            continue
        for function in ast.walk(top):
            if not isinstance(function, ast.FunctionDef) or function.name == "__repr__":
                continue
            for statement in ast.walk(function):
                if not isinstance(statement, ast.stmt) or _is_left_out(statement):
                    continue
                last = statement.end_lineno or statement.lineno
                if body := getattr(statement, "body", None):
                    last = max(body[0].lineno - 1, statement.lineno)
                for line in range(statement.lineno, last + 1):
                    first_lines[line] = statement.lineno
    return first_lines


def _is_in_annotation(node: Any) -> bool:
    while node.parent:
        if node.parent.type == "annassign" and node is node.parent.children[1]:
            return True
        node = node.parent
    return False


def _mutated_code(node: Any, operator: Any, index: int) -> str:
    """Mutates a copy, since an operator changes the node, or its first child, in place."""
    twin = copy(node)
    if hasattr(node, "children"):
        twin.children = list(map(copy, node.children))
    return operator.mutate(twin, index).get_code()


def _shared_start(one: str, other: str) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length


def _difference(before: str, after: str) -> tuple[int, str, str]:
    """Returns where two texts begin to differ, and the part of each that does. The new part keeps the line count."""
    start = _shared_start(before, after)
    same_end = _shared_start(before[start:][::-1], after[start:][::-1])
    old = before[start : len(before) - same_end]
    new = after[start : len(after) - same_end]
    return start, old, new + " \\\n" * (old.count("\n") - new.count("\n"))


def places(file: str, source: str) -> Iterator[list[Mutant]]:
    """Yields the mutants of each place that has any: an operator, a constant, a condition or a loop."""
    first_lines = statements(file, source)
    line_offsets = [0, 0]
    for text in source.split("\n"):
        line_offsets.append(line_offsets[-1] + len(text) + 1)
    provider = OperatorProvider()
    operators = [provider[name]() for name in OPERATORS]
    for node in ast_nodes(get_ast(source)):
        if node.type in ("name", "string", "newline") or _is_in_annotation(node):
            continue
        by_place = defaultdict(list)
        for operator in operators:
            for index, ((line, column), _) in enumerate(operator.mutation_positions(node)):
                if line not in first_lines:
                    continue
                before = node.get_code()
                after = _mutated_code(node, operator, index)
                prefix = node.get_first_leaf().prefix
                if node.type == "number":  # Its operator drops the line break before it.
                    after = prefix + after.strip()
                start, old, new = _difference(before, after)
                offset = line_offsets[node.start_pos[0]] + node.start_pos[1] - len(prefix) + start
                change = type(operator).__name__
                if node.type == "number":
                    change += f"_{after.split()[-1]}"
                name = f"{file}:{line}:{column} {change}"
                by_place[line, column].append(Mutant(file, first_lines[line], offset, old, new, name))
        yield from by_place.values()


def draw(population: Sequence[list[Mutant]], size: int, seed: int, used: Collection[Mutant] = ()) -> list[Mutant]:
    """Draws places uniformly, and then one mutant of each. No place of a `used` mutant is drawn again."""
    rng = random.Random(seed)
    taken = set(used)
    free = [place for place in population if taken.isdisjoint(place)]
    return [rng.choice(place) for place in rng.sample(free, size)]


def mutated(source: str, mutants: Sequence[Mutant]) -> str:
    """Applies mutants of different statements to their file."""
    for mutant in sorted(mutants, key=lambda each: -each.offset):
        end = mutant.offset + len(mutant.old)
        if source[mutant.offset : end] != mutant.old:
            raise ValueError(f"{mutant.name} was drawn from another version of vLLM")
        source = source[: mutant.offset] + mutant.new + source[end:]
    return source
