"""Each fault of the scheduler changes attention's output, through vLLM's own cache manager and no engine."""

import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from benchmarks.tracer.injected import scheduling
from harness.kv.attention import GatherPlan, Span, write

pytestmark = pytest.mark.long  # For vLLM's import.

BLOCK = 16
BLOCKS = 9
SIZE = 8
A, B, C, D = (list(range(start, start + BLOCK)) for start in range(0, 4 * BLOCK, BLOCK))


class Server:
    """One request at a time. As in a real model, a token's key and value depend on all before it."""

    def __init__(self):
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.kv_cache_manager import KVCacheManager
        from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec

        kv_cache_utils.init_none_hash(sha256)
        spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=SIZE, dtype=torch.float32)
        config = KVCacheConfig(BLOCKS, [], [KVCacheGroupSpec(["layer"], spec)])
        self.manager = KVCacheManager(config, 256, BLOCK, BLOCK)
        self.hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        self.cache = torch.zeros(BLOCKS, 1, BLOCK, 2 * SIZE)
        self.ids = count()

    def ask(self, prompt, answer=0, cancel_at=None):
        from vllm import SamplingParams
        from vllm.v1.request import Request, RequestStatus

        request = Request(str(next(self.ids)), prompt, SamplingParams(), None, block_hasher=self.hasher)
        hit_blocks, start, _ = self.manager.get_computed_blocks(request)
        end = cancel_at or len(prompt)
        assert self.manager.allocate_slots(request, end - start, start, hit_blocks)
        output = attend(self.cache, self.manager.get_block_ids(request.request_id)[0], prompt[:end], start)
        request.num_computed_tokens = end
        if not cancel_at:
            request.append_output_token_ids(answer)
        request.status = RequestStatus.FINISHED_ABORTED if cancel_at else RequestStatus.FINISHED_LENGTH_CAPPED
        self.manager.free(request)
        return output


def attend(cache, pages, tokens, start):
    """Writes the tokens from `start` on, and returns the last one's attention."""
    pages = torch.tensor(pages)
    for position in range(start, len(tokens)):
        numbers = random.Random(str(tokens[: position + 1]))
        key, value = torch.tensor([numbers.gauss() for _ in range(2 * SIZE)]).view(2, 1, 1, SIZE)
        write(cache, key, value, pages[[position // BLOCK]] * BLOCK + position % BLOCK)
    output = torch.empty(1, 1, SIZE)
    GatherPlan([Span(0, 1, pages, len(tokens))], BLOCK, None).attend(torch.ones(1, 1, SIZE), cache, 0.5, output)
    return output


def continue_an_answer(server):
    server.ask(A[:-1], answer=A[-1])
    return server.ask(A + B)


def return_after_eviction(server):
    server.ask(A + B)
    server.ask(C * (BLOCKS - 1))
    return server.ask(A + B)


def retry_a_cancelled_prompt(server):
    server.ask(A + B, cancel_at=BLOCK)
    server.ask(C)
    return server.ask(A + B)


def repeat_text_after_another_prefix(server):
    server.ask(A + B)
    server.ask(C)
    return server.ask(C + B + D)


@pytest.mark.parametrize(
    ("kind", "requests"),
    [
        (scheduling.LastSampledTokenCached, continue_an_answer),
        (scheduling.HashOutlivesEviction, return_after_eviction),
        (scheduling.InterruptedPrefillStaysListed, retry_a_cancelled_prompt),
        (scheduling.HashIgnoresPrefix, repeat_text_after_another_prefix),
    ],
)
def test_a_fault_of_the_prefix_cache_changes_the_output(monkeypatch, kind, requests):
    right_output = requests(Server())
    fault = kind()
    fault.install(monkeypatch.setattr)
    server = Server()
    assert torch.equal(server.ask(A + B), server.ask(A + B))
    assert fault.firings == 0
    assert not torch.allclose(requests(Server()), right_output, atol=1e-3)
    assert fault.firings > 0


def test_two_decodes_whose_blocks_were_not_sent_overwrite_each_other():
    def first_output(admitted):
        running = SimpleNamespace(req_ids=["a", "b"], resumed_req_ids=set(), new_block_ids=[([3],), ([4],)])
        step = SimpleNamespace(
            scheduled_cached_reqs=running, scheduled_new_reqs=admitted, num_scheduled_tokens={"a": 1, "b": 1}
        )
        (first_blocks,), (second_blocks,) = (
            scheduling.NewBlockNeverSent().lose_blocks(step).scheduled_cached_reqs.new_block_ids
        )
        cache = torch.zeros(BLOCKS, 1, BLOCK, 2 * SIZE)
        attend(cache, [1, *first_blocks], [*A, 1], 0)
        attend(cache, [2, *second_blocks], [*B, 1], 0)
        return attend(cache, [1, *first_blocks], [*A, 1, 2], BLOCK + 1)

    assert not torch.allclose(first_output(["c"]), first_output([]), atol=1e-3)
