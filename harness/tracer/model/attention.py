"""An attention layer of the tracer: its weights, and its exact output. MLA is the same with factored weights."""

import math
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from harness.models.layers import AttentionLayer, MlaLayer
from harness.tracer.model.rounding import as_cached
from harness.tracer.model.tokens import CONTENT, OFFSET, ONE, QUERY, READ_SIZE, embedding, sparse_signs

ROPE_THETA = 2.0**64  # Most dimensions then do not turn, and so are not rounded.
STILL_RADIANS = 2.0**-30  # A pair that turns less than this per token is left as it is.
UNIT = 0.25  # Sixteen signs times this have a variance of 1.
SCORE_SPREAD = 2.0  # Of a query whose sharpness is 1.
KEY_CONSTANT = 4.0
SCORE_OFFSET = 112.0  # exp() of it overflows float32, and exp() of its negative underflows.
MAX_MLA_HEAD_GROUPS = 4
# The noise of a score, per unit of the scores' spread. It allows for a kernel that rounds scores to the dtype.
SCORE_NOISE = 2.0
SCORES_AT_ONCE = 2**19


@dataclass(frozen=True)
class Rotary:
    """The oracle lists a head's dimensions in `order`, which puts each turning pair side by side, at the front."""

    order: np.ndarray
    frequencies: tuple[float, ...]  # Radians per token.

    def apply(self, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """In place, on [heads, tokens, size]."""
        turns = _turns(self.frequencies, 2 ** int(positions.max()).bit_length())
        heads.view(np.complex64)[..., : len(self.frequencies)] *= turns[positions]
        return heads


@cache
def _turns(frequencies: tuple[float, ...], positions: int) -> np.ndarray:
    return np.exp(1j * np.outer(np.arange(positions), frequencies)).astype(np.complex64)


def _rotary(head_size: int, rope_size: int, interleaved: bool) -> Rotary:
    """The last `rope_size` dimensions turn."""
    start = head_size - rope_size
    turning = np.arange(start, head_size)
    if not interleaved:
        turning = turning.reshape(2, -1).T.ravel()
    frequencies = ROPE_THETA ** (-np.arange(0, rope_size, 2) / max(rope_size, 1))
    return Rotary(np.concatenate([turning, np.arange(start)]), tuple(frequencies[frequencies > STILL_RADIANS]))


@dataclass
class Attention:
    """Projections are [heads, size, READ_SIZE]. An MLA layer has the factors of its keys and values too."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    rotary: Rotary
    head_groups: int  # Each has logits of its own: one for each KV head.
    window: int | None = None
    sinks: np.ndarray | None = None
    kv_cache_dtype: str = "auto"
    latent: np.ndarray | None = None
    from_latent: np.ndarray | None = None
    typical_output: float = 1.0
    readout: np.ndarray = field(init=False)  # [heads, size, logits of the head's group]

    @property
    def heads(self) -> int:
        return len(self.query)

    @property
    def output_size(self) -> int:
        return self.value.shape[1]

    @cached_property
    def _key_table(self) -> np.ndarray:
        return embedding() @ self.key[:, self.rotary.order].transpose(0, 2, 1)

    @cached_property
    def _query_weights(self) -> np.ndarray:
        scale = np.float32(1 / math.sqrt(self.query.shape[1]))
        return np.ascontiguousarray(self.query[:, self.rotary.order].transpose(0, 2, 1)) * scale

    @cached_property
    def term_table(self) -> np.ndarray:
        """What each token adds to each logit if a head attends to it alone: [heads, vocabulary, logits]."""
        values = embedding() @ self.value.transpose(0, 2, 1)
        if self.latent is None:  # A latent is exact in every cache dtype.
            values = as_cached(values, self.kv_cache_dtype)
        return values.repeat(self.heads // len(values), axis=0) @ self.readout

    @cached_property
    def _squared_term_table(self) -> np.ndarray:
        return np.square(self.term_table)

    def queries(self, sequence: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.queries_of(sequence[positions], positions)

    def queries_of(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[heads, rows, size], with the softmax scale."""
        return self.rotary.apply(embedding()[tokens] @ self._query_weights, positions)

    def keys(self, sequence: np.ndarray, first: int = 0) -> np.ndarray:
        """[KV heads, tokens from `first` on, size], as they come back from the cache."""
        keys = self._key_table.take(sequence[first:], axis=1)
        self.rotary.apply(keys, np.arange(first, len(sequence)))
        if self.latent is None:
            return as_cached(keys, self.kv_cache_dtype)
        turned = slice(2 * len(self.rotary.frequencies))
        keys[..., turned] = as_cached(keys[..., turned], self.kv_cache_dtype)
        return keys

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each head's share of its group's logits, and the variance of that share's noise: [heads, rows, logits]."""
        first = self._oldest(positions[0])
        keys = self.keys(sequence, first).transpose(0, 2, 1)
        terms = self.term_table.take(sequence[first:], axis=1)
        squared_terms = self._squared_term_table.take(sequence[first:], axis=1)
        shares = np.empty((self.heads, len(positions), terms.shape[-1]), np.float32)
        scatter = np.empty_like(shares)
        scatter_about_share = np.empty_like(shares)
        rows_at_once = min(max(SCORES_AT_ONCE // (self.heads * len(sequence)), 16), 128)
        for start in range(0, len(positions), rows_at_once):
            rows = slice(start, start + rows_at_once)
            seen = slice(self._oldest(positions[start]) - first, positions[rows][-1] + 1 - first)
            queries = self.queries(sequence, positions[rows])
            by_kv_head = queries.reshape(len(keys), -1, queries.shape[-1]) @ keys[..., seen]
            age = positions[rows, None] - first - np.arange(seen.start, seen.stop)
            weights = self._softmax(by_kv_head.reshape(self.heads, *age.shape), age)
            share = shares[:, rows] = weights @ terms[:, seen]
            sink_weight = 1 - weights.sum(axis=-1, keepdims=True)
            np.square(weights, out=weights)
            scatter[:, rows] = weights @ squared_terms[:, seen]
            scatter[:, rows] += (weights.sum(axis=-1, keepdims=True) + np.square(sink_weight)) * np.square(share)
            scatter_about_share[:, rows] = scatter[:, rows] - 2 * share * (weights @ terms[:, seen])

        # Rounding moves each score, which shifts weight between tokens. Each weight is rounded, and then the output.
        score_spread = SCORE_SPREAD * np.abs(embedding()[sequence[positions], QUERY.start, None])
        of_weights = scatter + np.square(SCORE_NOISE * score_spread) * np.maximum(scatter_about_share, 0)
        return shares, of_weights / 2 + np.square(shares).mean(axis=-1, keepdims=True)

    def _oldest(self, position: int) -> int:
        return max(position + 1 - self.window, 0) if self.window else 0

    def _softmax(self, scores: np.ndarray, age: np.ndarray) -> np.ndarray:
        """In place. A sink is one more score of each head, whose value is zero."""
        hidden = (age < 0) | (age >= self.window) if self.window else age < 0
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


def _projection(rng: np.random.RandomState, heads: int, size: int, columns: slice, gain: float) -> np.ndarray:
    return gain * sparse_signs(rng, heads * size, columns, READ_SIZE).reshape(heads, size, READ_SIZE)


def _add_offset(query: np.ndarray, key: np.ndarray, pair: list[int]) -> None:
    """Gives the last pair of dimensions, which does not turn, to a term that is the same for all keys."""
    query[:, pair] = 0
    key[:, pair] = 0
    key[:, pair[0], ONE] = KEY_CONSTANT
    query[:, pair[0], OFFSET] = 2.0 ** math.ceil(math.log2(SCORE_OFFSET * math.sqrt(query.shape[1]) / KEY_CONSTANT))


def attention_weights(
    rng: np.random.RandomState, layer: AttentionLayer, rotates: bool, kv_cache_dtype: str
) -> Attention:
    query = _projection(rng, layer.heads, layer.head_size, QUERY, UNIT * SCORE_SPREAD)
    key = _projection(rng, layer.kv_heads, layer.head_size, CONTENT, UNIT)
    value = _projection(rng, layer.kv_heads, layer.value_size, CONTENT, UNIT)
    _add_offset(query, key, [layer.head_size // 2 - 1, layer.head_size - 1])
    return Attention(
        query,
        key,
        value,
        _rotary(layer.head_size, layer.head_size if rotates else 0, interleaved=False),
        head_groups=layer.kv_heads,
        window=layer.window,
        sinks=rng.randint(2, 10, layer.heads).astype(np.float32) if layer.sinks else None,
        kv_cache_dtype=kv_cache_dtype,
    )


def mla_weights(rng: np.random.RandomState, layer: MlaLayer, kv_cache_dtype: str) -> Attention:
    head_size = layer.nope_size + layer.rope_size
    latent = UNIT * sparse_signs(rng, layer.latent_size, CONTENT, READ_SIZE)
    per_head = layer.nope_size + layer.value_size
    from_latent = sparse_signs(rng, layer.heads * per_head, slice(0, layer.latent_size), layer.latent_size, terms=4) / 2
    expanded = (from_latent @ latent).reshape(layer.heads, per_head, READ_SIZE)
    rope_key = _projection(rng, 1, layer.rope_size, CONTENT, UNIT).repeat(layer.heads, axis=0)
    query = _projection(rng, layer.heads, head_size, QUERY, UNIT * SCORE_SPREAD)
    key = np.concatenate([expanded[:, : layer.nope_size], rope_key], axis=1)
    _add_offset(query, key, [head_size - 2, head_size - 1])
    return Attention(
        query,
        key,
        expanded[:, layer.nope_size :],
        _rotary(head_size, layer.rope_size, interleaved=True),
        head_groups=math.gcd(layer.heads, MAX_MLA_HEAD_GROUPS),
        kv_cache_dtype=kv_cache_dtype,
        latent=latent,
        from_latent=from_latent,
    )
