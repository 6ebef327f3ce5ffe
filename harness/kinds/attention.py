"""Mirrors attention over cached keys and values. decoders.py has the architectures that serve it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from harness.kinds.base import (
    Architecture,
    Built,
    CannotMirror,
    CannotSplit,
    Layer,
    Mixer,
    ModelLayers,
    OnCpu,
    Size,
    Tensors,
    Workers,
    added,
    check_split,
    fewer,
    share,
)
from harness.kinds.rope import RopeParameters, Rotary, own_rotary, plain_rotary, rope_name, scaled_rope_of
from harness.kinds.rounding import PER_TOKEN_DTYPES, as_cached
from harness.kinds.scales import ODD_FACTOR, Scales, add_peaks, has_checkpoint_scales, scales_of
from harness.kinds.tokens import CONTENT, OFFSET, ONE, QUERY, READ_SIZE, embedding, sparse_signs

MIN_HEAD_SIZE = 8
MAX_HEAD_SIZE = 1024
UNIT = 0.25  # Sixteen signs times this have a variance of 1.
SCORE_SPREAD = 2.0  # Of a query whose sharpness is 1.
KEY_CONSTANT = 4.0
SCORE_OFFSET = 112.0  # exp() of it overflows float32, and exp() of its negative underflows.
# Real models in bfloat16 have products of a query and a key this large. It is past the finite masks of some kernels.
EXTREME_PRODUCT = 2.0**18
# The noise of a score, per unit of the scores' spread. It allows for a kernel that rounds scores to the dtype.
SCORE_NOISE = 2.0
SCORES_AT_ONCE = 2**19
MAX_SOFT_CAP = 8.0  # The scores of sharp queries reach it.
CAPS_IN_AN_OFFSET = 100  # A tanh that is made of exp() overflows there.
# An architecture with ALiBi is as wide as its attention, so its weights grow with the square of the heads.
MIN_WIDTH = 320
MAX_ALIBI_WIDTH = 1024
# FlashAttention 3 multiplies weights by 256 before it rounds them to fp8. It loses those below 2^-18 of the largest,
# which in so many copies of one token adds up to one rounding.
COPIES_PER_ROUNDING = 2**14
MIN_RUN_TOKENS = 8
PAST_A_CHUNK = "context beyond the first local chunk"
FAR_PAST_THE_CAP = "scores far past the soft cap"
EXTREME_SCORES = "scores at the extremes of real models"
AFTER_A_RUN = "many copies of one token in an fp8 cache"
PLAIN_SPECS = ("FullAttention", "SlidingWindow", "ChunkedLocalAttention")

# Some of the positions, their attention weights, and what each attended key adds to each logit, plain and squared.
Weighed = tuple[slice, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class AttentionLayer(Layer):
    """`window` counts the current token. With `chunk`, a token sees only its own stretch of that many."""

    NAME = "attention"
    COUNTS: ClassVar = {"heads": "query heads", "kv_heads": "KV heads"}

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    chunk: int | None = None
    alibi: str | None = added(None)  # The bias is "linear" in the distance, or in its "sqrt".
    rope: RopeParameters | None = added(None)  # The model's own, if it is scaled.

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        module = built.module
        if "Attention" not in module.classes or built.spec not in PLAIN_SPECS:
            return None
        alibi = None
        if getattr(module.impl, "alibi_slopes", None) is not None:
            alibi = "sqrt" if module.use_alibi_sqrt else "linear"
        return cls(
            heads=module.num_heads,
            kv_heads=module.num_kv_heads,
            head_size=module.head_size,
            value_size=module.head_size_v,
            window=built.window,
            sinks=getattr(module.impl, "sinks", None) is not None,
            soft_cap=getattr(module.impl, "logits_soft_cap", None) or None,
            chunk=built.chunk,
            alibi=alibi,
            rope=scaled_rope_of(built.parent),
        )

    def leaves_out(self, built: Built) -> list[str]:
        module = built.module
        names = [f"the attention option {option}" for option in getattr(module.impl, "other_options", ())]
        if module.classes[0] not in ("Attention", "ChunkedLocalAttention"):
            names.append(f"what {module.classes[0]} adds to attention")
        return names

    @property
    def head_groups(self) -> int:
        return self.kv_heads

    @property
    def group_size(self) -> int:
        """Counts the query heads of one KV head."""
        return self.heads // self.kv_heads

    def cache_bytes(self, tokens: int, requests: int) -> int:
        return 2 * tokens * self.kv_heads * (self.head_size + self.value_size)

    def check(self) -> None:
        super().check()
        if self.head_size % 2 or not MIN_HEAD_SIZE <= self.head_size <= MAX_HEAD_SIZE:
            limits = f"from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
            raise CannotMirror(f"its head size is {self.head_size}, not even and {limits}")
        if self.heads % self.kv_heads:
            raise CannotMirror(f"its {self.heads} query heads do not divide among {self.kv_heads} KV heads")

    def check_workers(self, workers: Workers) -> None:
        check_split(self.heads, "query heads", workers.tp)
        check_split(self.kv_heads, "KV heads", workers.tp, replicable=True)
        if workers.dcp == 1:
            return
        least_tp = workers.dcp * self.kv_heads
        if workers.tp < least_tp:
            raise CannotSplit(f"dcp={workers.dcp} needs tp={least_tp} or more for the model's {self.kv_heads} KV heads")
        if self.group_size % workers.dcp:
            raise CannotSplit(f"dcp={workers.dcp} does not divide the {self.group_size} query heads of a KV head")

    def divided(self, factor: int, workers: Workers) -> Self:
        kv_heads = share(self.kv_heads, factor, workers.tp)
        return replace(self, kv_heads=kv_heads, heads=self.group_size * kv_heads)

    def narrowed(self, size: Size) -> Self:
        workers = size.workers
        if self.alibi:
            width = MIN_WIDTH if size.kv_heads else MAX_ALIBI_WIDTH
            enough_kv_heads = math.ceil(width / (self.group_size * self.head_size)) + workers.tp - 1
            size = replace(size, kv_heads=enough_kv_heads, query_width=2 * width)
        kv_heads = fewer(self.kv_heads, size.kv_heads or self.kv_heads, workers.tp)
        group_size = self.group_size
        if size.query_width:
            most = max(size.query_width // (kv_heads * self.head_size), 2)
            workers_per_kv_head = workers.tp // math.gcd(kv_heads, workers.tp)
            group_size = fewer(group_size, most, math.lcm(workers_per_kv_head, workers.dcp))
        window = self.window and min(self.window, size.window or self.window)
        chunk = self.chunk and fewer(self.chunk, max(2 * size.block_tokens, 64), size.block_tokens)
        soft_cap = self.soft_cap and min(self.soft_cap, MAX_SOFT_CAP)
        heads = group_size * kv_heads
        return replace(self, heads=heads, kv_heads=kv_heads, window=window, chunk=chunk, soft_cap=soft_cap)

    def differences(self, small: Self) -> list[str]:
        notes = super().differences(small)
        if small.window != self.window:
            notes.append(f"a window of {small.window} for {self.window}, so that contexts pass it")
        if small.chunk and small.chunk != self.chunk:
            notes.append(f"chunks of {small.chunk} for {self.chunk} tokens, so that contexts span several")
        if small.soft_cap and small.soft_cap != self.soft_cap:
            notes.append(f"a soft cap of {small.soft_cap:g} for {self.soft_cap:g}, so that scores reach it")
        return notes

    def traits(self) -> dict[str, str]:
        traits = {}
        if self.soft_cap:
            traits["soft_cap"] = "the soft cap on scores"
        if self.chunk:
            traits["chunk"] = "chunked local attention"
        if self.alibi:
            traits["alibi"] = "ALiBi"
        if self.rope:
            traits["rope"] = rope_name(self.rope)
        return traits

    def on_cpu(self, speculates: bool) -> OnCpu:
        if self.value_size != self.head_size:
            return OnCpu("TRITON_ATTN_DIFFKV", takes_float32=False)
        return OnCpu()

    def _rotary(self, architecture: Architecture) -> Rotary:
        if self.rope:
            return own_rotary(self.rope, self.head_size, architecture.model.max_tokens)
        return plain_rotary(self.head_size, self.head_size * architecture.rotates_in(self), interleaved=False)

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        model = architecture.model
        mixer = Attention(
            query=projection(rng, self.heads, self.head_size, QUERY, UNIT * SCORE_SPREAD),
            key=projection(rng, self.kv_heads, self.head_size, CONTENT, UNIT),
            value=projection(rng, self.kv_heads, self.value_size, CONTENT, UNIT),
            rotary=self._rotary(architecture),
            kv_cache_dtype=model.kv_cache_dtype,
            window=self.window,
            chunk=self.chunk,
            soft_cap=self.soft_cap,
            softmax_scale=architecture.softmax_scale(self, self.head_size),
            alibi=self.alibi,
            slopes=architecture.alibi_slopes(self),
        )
        if self.sinks:
            mixer.sinks = rng.randint(2, 10, self.heads).astype(np.float32)

        has_peaks = model.scaled and model.kv_cache_dtype in PER_TOKEN_DTYPES
        pair = [self.head_size // 2 - 1, self.head_size - 1]
        if has_peaks:
            add_peaks(rng, mixer.key)
            add_peaks(rng, mixer.value)
            mixer.query[:, pair] = 0
            mixer.value_unit = (np.arange(self.value_size) < self.value_size - 1).astype(np.float32)[:, None]
        elif not self.alibi and mixer.rotary.leaves_alone(pair[0], model.max_tokens):
            offset = SCORE_OFFSET
            if self.soft_cap and len(earlier) == len(model.layers) - 1:  # A NaN here reaches no other layer's cache.
                offset = CAPS_IN_AN_OFFSET * self.soft_cap
            add_offset(mixer.query, mixer.key, pair, offset)
            is_last = not any(isinstance(later, AttentionLayer) for later in model.layers[len(earlier) + 1 :])
            if model.extreme_scores and is_last and not (self.soft_cap or self.rope) and self.reads is None:
                mixer.query[:, pair[0], OFFSET] = EXTREME_PRODUCT / KEY_CONSTANT
                mixer.key[:, pair[0], OFFSET] = KEY_CONSTANT / 16  # Some scores then stand far above all the others.
                mixer.has_extremes = True
        mixer.fit_to_cache(model, earlier[: self.reads], may_ignore_rotation=not self.rope)

        if self.reads is None:
            return mixer
        source = earlier[self.reads]
        assert isinstance(source, Attention)
        return replace(mixer, key=source.key, value=source.value, keeps_cache=False)


def projection(rng: np.random.RandomState, heads: int, size: int, columns: slice, gain: float) -> np.ndarray:
    """Draws weights of [heads, size, READ_SIZE] that read these columns of the embedding."""
    return gain * sparse_signs(rng, heads * size, columns, READ_SIZE).reshape(heads, size, READ_SIZE)


def add_offset(query: np.ndarray, key: np.ndarray, pair: list[int], offset: float = SCORE_OFFSET) -> None:
    """Gives a pair of dimensions that does not turn to a term of the score that is the same for all keys."""
    query[:, pair] = 0
    key[:, pair] = 0
    key[:, pair[0], ONE] = KEY_CONSTANT
    least = offset * math.sqrt(query.shape[1]) / KEY_CONSTANT
    query[:, pair[0], OFFSET] = 2.0 ** math.ceil(math.log2(least))


@dataclass
class Attention(Mixer):
    """The projections are [heads, size, READ_SIZE]. A subclass changes `cached_keys`, `cached_values` or `adjust`."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    rotary: Rotary
    kv_cache_dtype: str = "auto"
    window: int | None = None
    sinks: np.ndarray | None = None
    _: KW_ONLY
    chunk: int | None = None
    soft_cap: float | None = None
    softmax_scale: float | None = None  # None stands for the usual one.
    alibi: str | None = None
    slopes: np.ndarray | None = None
    scales: Scales = field(default_factory=Scales)
    # Values stay exact in the cache if they change by halves of this. It is 0 for a dimension that only sets a scale.
    value_unit: np.ndarray | float = 1.0
    keeps_cache: bool = True
    has_extremes: bool = False
    inputs: np.ndarray = field(default_factory=embedding)  # What the layer reads for each token.

    @property
    def heads(self) -> int:
        return len(self.query)

    @property
    def output_size(self) -> int:
        return self.value.shape[1]

    def fit_to_cache(self, model: ModelLayers, earlier: Sequence[Mixer], may_ignore_rotation: bool) -> None:
        """Scales the weights so that scores have their usual spread, and so that a quantised cache holds them."""
        usual_scale = self.query.shape[1] ** -0.5
        score_gain = (self.softmax_scale or usual_scale) / usual_scale * self.rotary.gain**2
        query_gain = 2.0 ** -math.ceil(math.log2(score_gain))
        self.query *= query_gain
        if not model.scaled:
            return
        # Every other layer's queries ignore the dimensions that turn. Its scores are then exact in fp8.
        index = sum(isinstance(mixer, Attention) for mixer in earlier)
        exact_scores = not self.rotary.frequencies or (may_ignore_rotation and index % 2 == 0)
        if exact_scores:
            self.query[:, self.rotary.turning] = 0
        self.scales = scales_of(model, index, exact_scores, query_gain)
        if has_checkpoint_scales(model):
            self.key = self.key * ODD_FACTOR
            self.value = self.value * ODD_FACTOR
            self.value_unit = ODD_FACTOR

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        conditions = {}
        if self.chunk:
            conditions[PAST_A_CHUNK] = positions >= self.chunk
        if self.soft_cap:
            conditions[FAR_PAST_THE_CAP] = self.inputs[sequence[positions], OFFSET] != 0
        if self.has_extremes:
            conditions[EXTREME_SCORES] = self.inputs[sequence[positions], OFFSET] != 0
        if self.scales.weight_noise:
            repeats = np.cumsum(np.diff(sequence, prepend=-1) == 0)
            conditions[AFTER_A_RUN] = repeats[positions] >= MIN_RUN_TOKENS
        return conditions

    def read_out(self, weights: np.ndarray) -> None:
        self.readout = weights * (self.value_unit != 0)

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        tensors = {"self_attn.q_proj.weight": architecture.reading(self.query), "self_attn.o_proj.weight": output}
        if self.keeps_cache:  # As in published checkpoints, a layer without a cache of its own has no scales.
            tensors["self_attn.k_proj.weight"] = architecture.reading(self.key)
            tensors["self_attn.v_proj.weight"] = architecture.reading(self.value)
            tensors |= self.scales.tensors()
        if self.sinks is not None:
            tensors["self_attn.sinks"] = self.sinks
        return tensors

    def cached_keys(self, keys: np.ndarray) -> np.ndarray:
        """Rounds rotated keys as the cache does."""
        return as_cached(keys, self.kv_cache_dtype, self.scales.key)

    def cached_values(self, values: np.ndarray) -> np.ndarray:
        return as_cached(values, self.kv_cache_dtype, self.scales.value)

    def adjust(self, scores: np.ndarray, sequence: np.ndarray, positions: np.ndarray, first: int) -> None:
        """Changes [heads, positions, tokens from `first` on] in place. Minus infinity hides a token."""
        tokens = np.arange(first, first + scores.shape[-1])
        if self.soft_cap:
            scores[:] = self.soft_cap * np.tanh(scores / self.soft_cap)
        if self.slopes is not None:
            distances = np.abs(positions[:, None] - tokens).astype(np.float32)
            scores -= self.slopes[:, None, None] * (np.sqrt(distances) if self.alibi == "sqrt" else distances)
        if self.chunk:
            scores[:, positions[:, None] // self.chunk > tokens // self.chunk] = -np.inf

    @cached_property
    def _key_table(self) -> np.ndarray:
        return self.inputs @ self.key[:, self.rotary.order].transpose(0, 2, 1)

    @cached_property
    def _query_weights(self) -> np.ndarray:
        scale = np.float32(self.softmax_scale or self.query.shape[1] ** -0.5)
        return np.ascontiguousarray(self.query[:, self.rotary.order].transpose(0, 2, 1)) * scale

    @cached_property
    def term_table(self) -> np.ndarray:
        """Says what each token adds to each logit if a head attends to it alone: [heads, vocabulary, logits]."""
        values = self.cached_values(self.inputs @ self.value.transpose(0, 2, 1))
        return values.repeat(self.heads // len(values), axis=0) @ self.readout

    @cached_property
    def _squared_term_table(self) -> np.ndarray:
        return np.square(self.term_table)

    def queries_of(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns [heads, positions, size], multiplied by the softmax scale."""
        return self.rotary.apply(self.inputs[tokens] @ self._query_weights, positions)

    def keys(self, sequence: np.ndarray, first: int = 0) -> np.ndarray:
        """Returns [KV heads, tokens from `first` on, size], as they come back from the cache."""
        keys = self._key_table.take(sequence[first:], axis=1)
        return self.cached_keys(self.rotary.apply(keys, np.arange(first, len(sequence))))

    def scores(self, sequence: np.ndarray, positions: np.ndarray, keys: np.ndarray, first: int = 0) -> np.ndarray:
        """Returns [heads, positions, keys], before the causal mask and the window. The keys start at `first`."""
        queries = self.queries_of(sequence[positions], positions)
        by_kv_head = queries.reshape(len(keys), -1, queries.shape[-1]) @ keys.transpose(0, 2, 1)
        scores = by_kv_head.reshape(self.heads, len(positions), -1)
        self.adjust(scores, sequence, positions, first)
        return scores

    def weights(self, sequence: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the attention weights, as [heads, positions, tokens]."""
        scores = self.scores(sequence, positions, self.keys(sequence))
        return self.softmax(scores, positions[:, None] - np.arange(len(sequence)))

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.summed(sequence, positions, self._weighed(sequence, positions))

    def _weighed(self, sequence: np.ndarray, positions: np.ndarray) -> Iterator[Weighed]:
        first = self.oldest(positions[0])
        keys = self.keys(sequence, first)
        terms = self.term_table.take(sequence[first:], axis=1)
        squared_terms = self._squared_term_table.take(sequence[first:], axis=1)
        rows_at_once = min(max(SCORES_AT_ONCE // (self.heads * len(sequence)), 16), 128)
        for start in range(0, len(positions), rows_at_once):
            rows = slice(start, start + rows_at_once)
            oldest = self.oldest(positions[start])
            newest = positions[rows][-1]
            seen = slice(oldest - first, newest + 1 - first)
            scores = self.scores(sequence, positions[rows], keys[:, seen], oldest)
            weights = self.softmax(scores, positions[rows, None] - np.arange(oldest, newest + 1))
            yield rows, weights, terms[:, seen], squared_terms[:, seen]

    def summed(
        self, sequence: np.ndarray, positions: np.ndarray, weighed: Iterable[Weighed]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Adds up the weighted terms, and returns what `written` does."""
        shares = np.empty((self.heads, len(positions), self.readout.shape[-1]), np.float32)
        scatter = np.empty_like(shares)
        scatter_about_share = np.empty_like(shares)
        sink_weights = np.empty((self.heads, len(positions), 1), np.float32)
        for rows, weights, terms, squared_terms in weighed:
            shares[:, rows] = share = weights @ terms
            sink_weights[:, rows] = sink_weight = 1 - weights.sum(axis=-1, keepdims=True)
            np.square(weights, out=weights)
            scatter[:, rows] = weights @ squared_terms
            scatter[:, rows] += (weights.sum(axis=-1, keepdims=True) + np.square(sink_weight)) * np.square(share)
            scatter_about_share[:, rows] = scatter[:, rows] - 2 * share * (weights @ terms)

        # Rounding moves each score, which shifts weight between tokens. Each weight is rounded, and then the output.
        score_spread = SCORE_SPREAD * np.abs(self.inputs[sequence[positions], QUERY.start, None])
        if self.slopes is not None:
            score_spread = np.maximum(score_spread, SCORE_SPREAD)
        of_scores = np.square(SCORE_NOISE * score_spread) * np.maximum(scatter_about_share, 0)
        of_scores *= 1 + self.scales.score_noise**2
        variance = (scatter + of_scores) / 2 + np.square(shares).mean(axis=-1, keepdims=True)
        if self.scales.weight_noise:
            # The weights of a flat query are all 1, which fp8 holds. Copies of one token all round alike.
            is_rounded = (score_spread > 0) | (self.sinks is not None)
            underflow = np.square(np.bincount(sequence).max() / COPIES_PER_ROUNDING)
            # Beside a sink, all weights may be too small for fp8. Each is then off by up to a 64th of a rounding.
            underflow += np.square(sink_weights / 64) * (positions[:, None] + 1)
            of_weights = 2 * scatter + np.square(shares) + underflow * self._squared_term_table.mean()
            variance += is_rounded * self.scales.weight_noise**2 * of_weights
        return shares, variance

    def oldest(self, position: int) -> int:
        if self.chunk:
            return position // self.chunk * self.chunk
        return max(position + 1 - self.window, 0) if self.window else 0

    def softmax(self, scores: np.ndarray, age: np.ndarray) -> np.ndarray:
        """Turns scores into weights, in place. A sink is one more score of each head, whose value is zero."""
        hidden = age < 0
        if self.window:
            hidden |= age >= self.window
        scores += np.where(hidden, np.float32(-np.inf), np.float32(0))
        peak = scores.max(axis=-1, keepdims=True)
        sink_weight: np.ndarray | float = 0.0
        if self.sinks is not None:
            peak = np.maximum(peak, self.sinks[:, None, None])
            sink_weight = np.exp(np.maximum(self.sinks[:, None, None] - peak, -30))
        scores -= peak
        weights = np.exp(np.maximum(scores, -30, out=scores), out=scores)  # Denormal numbers are slow.
        weights *= 1 / (weights.sum(axis=-1, keepdims=True) + sink_weight)
        return weights
