"""Finds out by asking what a server that someone else started can take."""

import re
from dataclasses import replace

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.tracer.sending import Answer, Sender
from harness.util.errors import UsageError

TOP_LOGPROBS_TO_TRY = (BANK_SIZE, 10, 5, 3, 2)
SHORTEST_TOKENS = 6
ECHO_TOKENS = 6


class CannotBeChecked(Exception):
    pass


class ServerFailed(Exception):
    pass


class Discovery:
    """Narrows a sender's limits to what its server takes, and keeps every answer so that it is judged.

    Only a request that the server declines shows a limit. Any other failure ends the discovery.
    """

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.answered: list[tuple[Round, list[Answer]]] = []
        self.first_refusal = ""

    async def run(self) -> None:
        sender = self.sender
        try:
            await self._find_request_form()
            if sender.client.endpoint.vllm:
                await self._read_cache_sizes()
            sender.limits = replace(sender.limits, echoes=await self._takes(ECHO_TOKENS, echo=True))
            longest = await self._longest_context()
            if not await self._takes(longest, answer_tokens=1):  # A prompt may have a limit of its own.
                longest -= 1
            sender.limits = replace(sender.limits, max_tokens=longest)
        except ServerFailed:
            # A server that never gave a token has shown no crash, and its URL may just be mistyped.
            if not any(answer.tokens for _, (answer,) in self.answered):
                raise

    async def _takes(self, tokens: int, echo: bool = False, answer_tokens: int = 2) -> bool:
        """Sends a request that comes to this many tokens with its answer."""
        prompt = tuple(7 * position % VOCABULARY_SIZE for position in range(tokens - answer_tokens))
        asked = Round((TracerRequest(prompt, answer_tokens, echo),))
        (answer,) = await self.sender.play(asked)
        if answer.declined:
            self.first_refusal = self.first_refusal or str(answer.failure)
            self.answered.append((asked, [replace(answer, failure=None)]))
            return False
        self.answered.append((asked, [answer]))
        if answer.failure:
            raise ServerFailed(answer.failure)
        return True

    async def _find_request_form(self) -> None:
        """Prefers token ids to text, and takes as many top logprobs as the server gives."""
        sender = self.sender
        for takes_token_ids in (True, False):
            for top_logprobs in TOP_LOGPROBS_TO_TRY:
                sender.limits = replace(sender.limits, takes_token_ids=takes_token_ids, top_logprobs=top_logprobs)
                if await self._takes(SHORTEST_TOKENS):
                    return
        raise CannotBeChecked(f"it gives no usable logprobs: {self.first_refusal}")

    async def _longest_context(self) -> int:
        """Bisects for the longest context that the server answers in full."""
        declined = self.sender.limits.max_tokens
        if declined <= SHORTEST_TOKENS:
            return SHORTEST_TOKENS
        if await self._takes(declined):
            return declined
        taken = SHORTEST_TOKENS
        while declined - taken > 1:
            middle = (taken + declined) // 2
            if await self._takes(middle):
                taken = middle
            else:
                declined = middle
        return taken

    async def _read_cache_sizes(self) -> None:
        """Reads the cache's settings, which vLLM lists among its metrics."""
        sender = self.sender
        spec = sender.tracer.spec
        line = re.search(r"^vllm:cache_config_info\{.*", await sender.client.fetch("/metrics") or "", re.MULTILINE)
        if line is None:
            return
        cache = dict(re.findall(r'(\w+)="([^"]*)"', line[0]))
        dtype = cache.get("cache_dtype", "auto")
        if dtype not in ("auto", spec.dtype, spec.kv_cache_dtype):
            raise UsageError(f"the server's cache is in {dtype}; write the tracer with --kv-cache-dtype {dtype}")
        sender.limits = replace(sender.limits, caches_prefixes=cache.get("enable_prefix_caching") != "False")
        sizes = [cache.get("block_size", ""), cache.get("num_gpu_blocks", "")]
        if all(re.fullmatch(r"[1-9][0-9]{0,8}", size) for size in sizes):
            block, blocks = map(int, sizes)
            sender.limits = replace(sender.limits, block_tokens=(block,), pool_tokens=(blocks - 1) * block)
