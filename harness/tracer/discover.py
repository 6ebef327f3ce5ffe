"""Finds out by asking what a server that someone else started can take."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from harness.core.trace import Options, Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.tracer.clients import with_options
from harness.tracer.conditions import MIN_CONTEXT_TOKENS
from harness.tracer.draws import Draws
from harness.tracer.limits import OPTIONS, Effort
from harness.tracer.model.checkpoint import token_name
from harness.tracer.sending import Answer, Sender
from harness.util.errors import UsageError

TOP_LOGPROBS_TO_TRY = (BANK_SIZE, 10, 5, 3, 2)
SHORTEST_TOKENS = 6
ECHO_TOKENS = 6
TRIAL = TracerRequest((5, 300, 500), 48)  # Its answer is so long that an ignored option cannot go unnoticed.
# These mean the same on any server, so an answer to them that is not right is wrong.
PLAIN_OPTIONS = ("no_logprobs", "stream")
# A server may ignore these or mean something else by them. They are used only if it answers a trial rightly.
COMMON_OPTIONS = ("temperature", "top_p", "logit_bias", "stop", "n", "text", "messages")
# vLLM 0.30 would give that request's choice of logprobs to every other client in its batch.
DISTURBING_OPTION = "logprob_token_ids"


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
            if longest >= MIN_CONTEXT_TOKENS:
                await self._find_options()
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

    async def _find_options(self) -> None:
        """Takes vLLM at its word for the fields that it lists. Any other server is tried with the common ones."""
        sender = self.sender
        if listed := await self._listed_fields():
            options = {"no_logprobs", "text", *listed.intersection(OPTIONS)} - {DISTURBING_OPTION}
            if await self._chat_adds_no_token():
                options.add("messages")
            # These two depend on its --logprobs-mode.
            if not await self._honours(replace(TRIAL, max_tokens=4, options=Options(logprobs=1))):
                options.discard("logprobs")
            is_raw = await self._honours(replace(TRIAL, max_tokens=4, options=Options(temperature=0.5)))
            sender.limits = replace(sender.limits, options=tuple(sorted(options)), raw_logprobs=is_raw)
            return

        sender.limits = replace(sender.limits, raw_logprobs=False, combines_options=False)
        for name in (*PLAIN_OPTIONS, *COMMON_OPTIONS):
            wider = replace(sender.limits, options=(*sender.limits.options, name))
            request = with_options(Draws(0, wider, Effort(), sender.tracer), TRIAL, name)
            if request != TRIAL and await self._honours(request, is_judged=name in PLAIN_OPTIONS):
                sender.limits = wider

    async def _listed_fields(self) -> set[str]:
        if self.sender.client.endpoint.vllm:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                schemas = json.loads(await self.sender.client.fetch("/openapi.json") or "")["components"]["schemas"]
                return set(schemas["CompletionRequest"]["properties"])
        return set()

    async def _chat_adds_no_token(self) -> bool:
        """Says no for an older tracer, which has no template, and for a server with a template of its own."""
        words = " ".join(token_name(self.sender.tracer.spec.tag, token) for token in TRIAL.prompt)
        return tuple(await self.sender.client.tokenize([{"role": "user", "content": words}])) == TRIAL.prompt

    async def _honours(self, request: TracerRequest, is_judged: bool = False) -> bool:
        """Tries a request's options. A failure counts as their refusal only if it repeats while plain requests work."""
        asked = Round((request,))
        (answer,) = await self.sender.play(asked)
        if answer.failure and not answer.declined:
            (second,) = await self.sender.play(asked)
            if not second.failure:
                self.answered.append((asked, [answer]))
                raise ServerFailed(answer.failure)
            await self._takes(SHORTEST_TOKENS)
        if answer.failure or answer.refused_options or answer.errors is None:
            return False
        if is_judged:
            self.answered.append((asked, [answer]))
        return is_judged or answer.errors.by_step.max() <= self.sender.tracer.bound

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
