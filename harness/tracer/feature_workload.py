"""The workload of an engine with features: rounds for each of them, and the usual ones with drafts and adapters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from harness.core.trace import Round, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.features import Features
from harness.tracer.limits import Effort, Limits
from harness.tracer.model.adapter import adapted, served_name
from harness.tracer.model.oracle import Tracer
from harness.tracer.planting import planted, room_needed
from harness.tracer.workload import Recipe, Tokens, Workload

ADAPTER_NAMES = ("a", "b", "c")
ADAPTER_VERSIONS = 3
SHARE_OF_DRAWS = 0.4  # For the features' own rounds.
PLANTED_IN_A_ROUND = 3
PROMPT_TOKENS = 200  # Long enough that planting a few tokens seldom moves the answer.
MAX_RIGHT_TOKENS = 12
# FLASH_ATTN cascades once at least 8 requests, and all that run, share 256 tokens.
CASCADE_PREFIX_TOKENS = 400
CASCADE_WIDTH = 24


class FeatureWorkload(Workload):
    def __init__(self, seed: int, limits: Limits, effort: Effort, features: Features, tracer: Tracer) -> None:
        super().__init__(seed, limits, effort)
        self.features = features
        self.tracer = tracer
        self.versions = dict.fromkeys(ADAPTER_NAMES, 0)
        self.under_adapters: list[TracerRequest] = []  # Of the last round that had any.

    def opening(self) -> Iterator[Round]:
        for make_round in self._own_rounds():
            yield make_round()
        yield from super().opening()

    def draw(self, wanted: set[frozenset[str]]) -> Round:
        if self.rng.random() < SHARE_OF_DRAWS:
            return self.rng.choice(self._own_rounds())()
        return self._varied(super().draw(wanted))

    def remember(self, requests: Sequence[TracerRequest], answers: Sequence[Tokens]) -> None:
        super().remember(requests, answers)
        with_adapter = [request for request in requests if request.adapter and not request.salt]
        self.under_adapters = sorted(with_adapter, key=lambda each: -len(each.prompt))[:3] or self.under_adapters

    def _own_rounds(self) -> list[Callable[[], Round]]:
        """In an order in which each finds what it needs in the cache."""
        rounds = []
        if self.features.draft_tokens:
            rounds += [self._drafts_alone, self._drafts_in_a_batch, self._continued]
        if self.features.adapters_in_a_batch:
            rounds += [self._one_adapter, self._swapped_adapter, self._mixed_adapters]
        if self.features.connector:
            rounds += [self._several_prompts, self._after_a_reset, self._longer_after_a_reset]
        if self.features.cascade:
            rounds.append(self._one_prefix_for_all)
        return rounds

    def _prompt(self, tokens: int = PROMPT_TOKENS) -> Tokens:
        """With whole blocks to be cached, where the longest context allows it."""
        room = self.limits.max_tokens - 2 * self.effort.decode_steps
        return self._tokens(self._near_an_edge(min(max(tokens, 4 * self.limits.block), room)))

    def _new_request(self, adapter: str | None = None) -> TracerRequest:
        return self._request(self._prompt(), self.effort.decode_steps, adapter=adapter)

    def _varied(self, drawn: Round) -> Round:
        """Most of its requests get one adapter, so that they still share their blocks."""
        requests = list(drawn.requests)
        if self.features.adapters_in_a_batch:
            usual = self._any_adapter()
            for at, request in enumerate(requests):
                requests[at] = replace(request, adapter=usual if self.rng.random() < 0.7 else self._any_adapter())
        if self.features.draft_tokens:
            lead_is_shared = any(request.reuse for request in requests)
            unshared = [at for at, request in enumerate(requests) if not request.reuse and (at or not lead_is_shared)]
            for at in unshared[:PLANTED_IN_A_ROUND]:
                requests[at] = self._with_drafts(requests[at], self._right_tokens())
        resets = self.features.connector and self.rng.random() < 0.3
        return replace(drawn, requests=tuple(requests), reset_before=resets)

    # Speculation

    def _right_tokens(self) -> int:
        return self.rng.randint(1, self.features.draft_tokens + 3)

    def _with_drafts(self, request: TracerRequest, right: int) -> TracerRequest:
        """An answer's first token is never drafted. So with one right token, the first drafts are all rejected."""
        right = min(right, MAX_RIGHT_TOKENS)
        lookup_tokens = self.features.lookup_tokens
        if len(request.prompt) < room_needed(lookup_tokens, right):
            return request
        prompt = planted(adapted(self.tracer, request.adapter), self.rng, request.prompt, lookup_tokens, right)
        steps = min(max(request.max_tokens, right + 3), self.limits.max_tokens - len(prompt))
        return replace(request, prompt=tuple(prompt), max_tokens=steps)

    def _drafts_alone(self) -> Round:
        return Round((self._with_drafts(self._new_request(), self.features.draft_tokens + 1),))

    def _drafts_in_a_batch(self) -> Round:
        """None, some and all of a step's drafts are right, and the next step's too. Half of them end a block."""
        drafts = self.features.draft_tokens
        block = self.limits.block
        requests = []
        for at, right in enumerate(2 * (1, 2, drafts, drafts + 1, drafts + 3)):
            request = self._new_request()
            if at % 2 and len(request.prompt) > block > 2:
                length = len(request.prompt) // block * block - self.rng.randint(1, 2)
                request = replace(request, prompt=request.prompt[:length])
            requests.append(replace(self._with_drafts(request, right), after_tokens=self.rng.randint(0, 2)))
        return Round(tuple(requests))

    def _continued(self) -> Round:
        """Reads blocks in which rejected drafts were written over."""
        return self._from_earlier([c.CONTINUED])

    def _from_earlier(self, reuses: Sequence[str]) -> Round:
        steps = self.effort.decode_steps
        requests = [self._reusing(reuse, *earlier, steps) for earlier in self.earlier for reuse in reuses]
        return Round(tuple(requests)) if requests else self._several_prompts()

    # LoRA

    def _adapter(self, name: str) -> str:
        return f"{name}.{self.versions[name]}"

    def _any_adapter(self) -> str | None:
        return self.rng.choice([None, *map(self._adapter, ADAPTER_NAMES)])

    def _one_adapter(self) -> Round:
        adapter = self._adapter(self.rng.choice(ADAPTER_NAMES))
        lead = self._new_request(adapter)
        sharing = self._reusing(c.SHARED, lead.prompt, (), self.effort.decode_steps)
        return Round((lead, replace(sharing, adapter=adapter, after_tokens=1), self._new_request(adapter)))

    def _swapped_adapter(self) -> Round:
        """Other weights come under a name that is in use, and prompts which that name has cached are sent again."""
        if not self.under_adapters:
            return self._one_adapter()
        old = str(self.under_adapters[0].adapter)
        name = served_name(old)
        self.versions[name] = (int(old.partition(".")[2]) + 1) % ADAPTER_VERSIONS
        prompts = [request.prompt for request in self.under_adapters if request.adapter == old]
        steps = self.effort.decode_steps
        return Round(
            tuple(self._request(each, steps, reuse=c.SWAPPED, adapter=self._adapter(name)) for each in prompts)
        )

    def _mixed_adapters(self) -> Round:
        """One prompt under the base model and under every adapter, which may be more than fit one batch."""
        adapters = [None, *map(self._adapter, ADAPTER_NAMES)]
        self.rng.shuffle(adapters)
        lead = self._request(self._prompt(), 2 * self.effort.decode_steps, adapter=adapters[0])
        again = replace(lead, max_tokens=self.effort.decode_steps, reuse=c.OTHER_ADAPTER, after_tokens=1)
        return Round((lead, *(replace(again, adapter=adapter) for adapter in adapters[1:])))

    # A connector

    def _several_prompts(self) -> Round:
        return self.round_of(Recipe(3, min(max(PROMPT_TOKENS, 6 * self.limits.block), self.limits.max_tokens)))

    def _after_a_reset(self) -> Round:
        """The engine has forgotten these prompts, so only the connector has their blocks."""
        reuses = [self.rng.choice((c.REPEATED, c.FORKED, c.CONTINUED, c.SHARED)), c.SALTED]
        return replace(self._from_earlier(reuses), reset_before=True)

    def _longer_after_a_reset(self) -> Round:
        """The first half of a prompt comes back to the engine's own cache, and then the whole is asked for."""
        if not self.earlier:
            return self._several_prompts()
        prompt, _ = self.earlier[0]
        steps = self.effort.decode_steps
        half = self._request(prompt[: len(prompt) // 2 + 1], steps, reuse=c.SHARED)
        return Round((half, self._request(prompt, steps, reuse=c.SHARED, after_tokens=1)), reset_before=True)

    # Cascade attention

    def _one_prefix_for_all(self) -> Round:
        steps = self.effort.decode_steps
        lead = self._request(self._prompt(2 * CASCADE_PREFIX_TOKENS), 3 * steps)
        requests = [lead]
        for _ in range(min(CASCADE_WIDTH, self.limits.widest) - 1):
            sharing = self._reusing(c.SHARED, lead.prompt, (), steps)
            requests.append(replace(sharing, after_tokens=self.rng.randint(1, steps // 2 + 1)))
        return Round(tuple(requests))
