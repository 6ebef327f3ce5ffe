"""Tiny hybrid models in a real vLLM server, against transformers and against the planner."""

import asyncio
import random
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.client.http import Client
from harness.config.extensions import read_extension
from harness.config.grid import CONF
from harness.core.cell import Cell
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.inspection import mismatches, missing_proofs
from harness.engine.server import StartFailure, Timeouts
from harness.kv import planner
from harness.models import tiny
from harness.models.config import read_model
from harness.models.shapes import Serving
from harness.models.without_vllm import cache_without_vllm
from harness.report.policies import held_plan

pytestmark = pytest.mark.engine

GRANITE, FALCON = tiny.CONFIGS
BUDGET_BYTES = 7_000_000
MAX_TOKENS, OUTPUT_TOKENS = 1024, 8
# Alone, one token; across a block of each policy while decoding; and over several chunks and blocks.
PROMPT_TOKENS = (1, 141, 268, 580)


def cell_of(model, policy, *args, **axes):
    axes = {"allocator": "integrated", "max_model_len": MAX_TOKENS, "chunk_tokens": 256} | axes
    args = (f"--kv-cache-memory-bytes={BUDGET_BYTES}", *args)
    return Cell(str(tiny.cached(model)), "cpu", "none", "float32", block_policy=policy, args=args, **axes)


def planned(cell):
    shape = cache_without_vllm(read_model(cell.model), Serving("float32", "float32", "float32"), 16).stock.shape
    return {
        "stock": lambda: planner.stock(shape),
        "aggregate": lambda: planner.aggregate(shape),
        "least-waste": lambda: planner.least_waste(shape, planner.typical_lengths(MAX_TOKENS)),
        "manual": lambda: planner.manual(shape, cell.block_size),
    }[cell.block_policy]()


def prompt_of(tokens, seed=0):
    return random.Random(f"{tokens} {seed}").choices(range(100, 49_000), k=tokens)


@cache
def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@cache
def true_logprobs(folder, prompt, answer):
    with torch.inference_mode():
        output = reference(folder)(torch.tensor([prompt + answer[:-1]]), use_cache=False, logits_to_keep=len(answer))
    return output.logits[0].log_softmax(-1)


async def mixed_batch(client, prompts):
    decoding = asyncio.Event()

    async def ask(prompt):
        if prompt is not prompts[0]:
            await decoding.wait()
        options = {"logprobs": True, "ignore_eos": True, "return_tokens_as_token_ids": True}
        completion = await client.complete(prompt, OUTPUT_TOKENS, on_token=lambda _: decoding.set(), **options)
        decoding.set()
        return prompt, completion

    return await asyncio.gather(*map(ask, prompts))


async def exercise(endpoint, pool_blocks):
    """Mixed batches until more blocks were handed out than the pool has, then one prompt twice."""
    async with Client(endpoint) as client:
        answers, seeds = [], count()
        while (await client.counters())["blocks_taken"] <= pool_blocks:
            seed = next(seeds)
            answers += await mixed_batch(client, [prompt_of(tokens, seed) for tokens in PROMPT_TOKENS])
            assert [completion.error for _, completion in answers if completion.error] == []
        for _ in range(2):  # With a prefix cache, the second starts from a stored state.
            answers += await mixed_batch(client, [prompt_of(PROMPT_TOKENS[-1])])
        return answers, await client.counters()


async def blocks_taken_by(endpoint, tokens):
    async with Client(endpoint) as client:
        before = await client.counters()
        assert not (await client.complete(prompt_of(tokens), 1)).error
        return (await client.counters())["blocks_taken"] - before["blocks_taken"]


@pytest.mark.parametrize(
    ("model", "policy", "block_size", "backend", "prefix_caching"),
    [
        (GRANITE, "stock", None, "paged", True),
        (GRANITE, "aggregate", None, "sdpa", False),
        (GRANITE, "least-waste", None, "paged", True),
        (GRANITE, "manual", 96, "sdpa", False),
        (FALCON, "stock", None, "sdpa", False),
        (FALCON, "aggregate", None, "paged", True),
        (FALCON, "least-waste", None, "paged", False),
        (FALCON, "manual", 80, "sdpa", True),
    ],
)
def test_logits_match_transformers_and_memory_matches_the_plan(
    launchers, tmp_path, model, policy, block_size, backend, prefix_caching
):
    caching = "--enable-prefix-caching" if prefix_caching else "--no-enable-prefix-caching"
    cell = cell_of(model, policy, caching, block_size=block_size, backend=backend)
    plan = planned(cell)
    with serve(serve_command(cell), launchers, tmp_path / "log", Timeouts(300, 120)) as server:
        geometry = server.geometry()
        answers, counters = asyncio.run(exercise(server.endpoint, geometry.blocks))
        # With a prefix cache, a sequence moves its state to a new block at every boundary.
        for tokens in () if prefix_caching else (plan.block_tokens, plan.block_tokens + 1):
            assert asyncio.run(blocks_taken_by(server.endpoint, tokens)) == plan.blocks([range(tokens, tokens + 1)])

    assert mismatches(cell, geometry) == []
    assert plan.packed == (policy != "stock")
    assert geometry.attention.block_tokens == plan.block_tokens
    assert geometry.blocks == BUDGET_BYTES // plan.block_bytes
    assert geometry.pool_bytes == geometry.blocks * plan.block_bytes
    lengths = planner.typical_lengths(MAX_TOKENS)
    assert held_plan(geometry).waste_bytes(lengths) == plan.waste_bytes(lengths)

    assert counters["mixed_steps"]
    assert counters["later_chunks"]
    assert bool(counters.get("cached_tokens")) == prefix_caching
    for prompt, completion in answers:
        assert (completion.error, len(completion.steps)) == (None, OUTPUT_TOKENS)
        truth = true_logprobs(cell.model, tuple(prompt), completion.token_ids)
        for step, row in zip(completion.steps, truth, strict=True):
            expected = {token: row[int(token.removeprefix("token_id:"))].item() for token in step.top}
            assert step.top == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("axes", "reason"),
    [
        ({"layout": "LBNHC"}, "keeps layers apart"),
        ({"allocator": "stock", "backend": "paged"}, "cannot split pages that lie side by side"),
    ],
)
def test_what_vllm_rules_out_is_refused_with_the_reason(launchers, tmp_path, axes, reason):
    command = serve_command(cell_of(FALCON, "aggregate", **axes))
    with pytest.raises(StartFailure), serve(command, launchers, tmp_path / "log", Timeouts(300, 120)):
        pass
    assert reason in logs.refusal(logs.read_log(tmp_path / "log"))


def test_a_server_without_kvcached_fails_each_of_its_proofs(launchers, tmp_path):
    cell = cell_of(FALCON, "stock")
    kvcached = read_extension("allocator", CONF / "allocators" / "kvcached.yaml")
    true_claims = replace(kvcached, proof_log=(), proof_worker=("torch:get_num_threads", "vllm:__version__"))
    with serve(serve_command(cell), launchers, tmp_path / "log", Timeouts(300, 120)) as server:
        assert missing_proofs(replace(cell, extensions=(true_claims,)), server) == []
        with (tmp_path / "log").open("a") as log:
            print("Failed to patch kv_cache_coordinator", file=log)
        failed = missing_proofs(replace(cell, extensions=(kvcached,)), server)
    assert len(failed) == 4
    assert "kv_tensors_created does not hold in the worker" in failed[-1]
