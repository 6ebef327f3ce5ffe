"""Mirrors MiniMax-M3's attention, in which each KV head reads only the k pages that an indexer ranks highest.

A page ranks by its best token. Index keys are signs, and queries weigh them by powers of two, so scores are exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from harness.kinds.attention import Attention, AttentionLayer
from harness.kinds.base import Architecture, Built, CannotMirror, Config, Mixer, OnCpu, Size, Tensors, the_only
from harness.kinds.decoders import full_attention_keys
from harness.kinds.rope import ROPE_THETA
from harness.kinds.rounding import PER_TOKEN_DTYPES
from harness.kinds.sparse_mla import PAST_THE_TOP_K, ROWS_AT_ONCE, UNJUDGED_VARIANCE
from harness.kinds.tokens import CONTENT, READ_SIZE

SIZE = 128  # vLLM's kernels take only this for a head, an index key and the tokens of a page.
SCORE_BITS = 16


@dataclass(frozen=True)
class PageSparseLayer(AttentionLayer):
    """A query's `top_pages` always include the sequence's `first_pages` and its own `last_pages`."""

    NAME = "page-sparse attention"

    top_pages: int = field(kw_only=True)
    first_pages: int = field(kw_only=True)
    last_pages: int = field(kw_only=True)
    page_tokens: int = field(kw_only=True, default=SIZE)

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        module = built.module
        indexer = getattr(getattr(module, "indexer", None), "impl", None)
        if indexer is None or not hasattr(indexer, "topk_blocks") or indexer.index_head_dim != SIZE:
            return None
        return cls(
            heads=module.num_heads,
            kv_heads=module.num_kv_heads,
            head_size=module.head_dim,
            value_size=module.head_dim,
            top_pages=indexer.topk_blocks,
            first_pages=indexer.init_blocks,
            last_pages=indexer.local_blocks,
            page_tokens=indexer.block_size,
        )

    @classmethod
    def includes(cls, built: Built) -> bool:
        return "MiniMaxM3IndexerCache" in built.module.classes

    def leaves_out(self, built: Built) -> list[str]:
        name = built.module.classes[0]
        return [] if name == "MiniMaxM3SparseAttention" else [f"what {name} adds to {self.NAME}"]

    def cache_bytes(self, tokens: int, requests: int) -> int:
        return super().cache_bytes(tokens, requests) + 2 * tokens * SIZE

    def check(self) -> None:
        super().check()
        if self.head_size != SIZE or self.page_tokens != SIZE:
            raise CannotMirror(f"its {self.NAME} has heads of {self.head_size} and pages of {self.page_tokens} tokens")

    def narrowed(self, size: Size) -> Self:
        """Leaves the indexer at least one page to choose."""
        top_pages = self.top_pages
        if size.window:
            top_pages = min(top_pages, max(size.window // self.page_tokens, 2))
        last_pages = min(self.last_pages, top_pages - 1)
        first_pages = min(self.first_pages, top_pages - 1 - last_pages)
        return replace(super().narrowed(size), top_pages=top_pages, first_pages=first_pages, last_pages=last_pages)

    def differences(self, small: Self) -> list[str]:
        notes = super().differences(small)
        if small.top_pages != self.top_pages:
            notes.append(f"the top {small.top_pages} for {self.top_pages} pages, so that the indexer has to choose")
        fixed_pages = self.first_pages + self.last_pages
        if small.first_pages + small.last_pages != fixed_pages:
            notes.append(f"{small.first_pages + small.last_pages} of {fixed_pages} pages that are always read")
        return notes

    def on_cpu(self, speculates: bool) -> OnCpu:
        """Asks for a pool that holds the widest batch."""
        return OnCpu(interpreted=True, takes_float32=False, pool_tokens=18 * SIZE)

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        """The index key holds a token's content twice, in the half of its dimensions that does not rotate."""
        dense = super().mixer(rng, architecture, earlier)
        assert isinstance(dense, Attention)
        content = np.arange(CONTENT.start, CONTENT.stop)
        index_key = np.zeros((SIZE, READ_SIZE), np.float32)
        index_key[np.arange(SIZE // 2, SIZE), np.tile(content, 2)] = 1
        index_query = np.zeros((self.kv_heads, SIZE, READ_SIZE), np.float32)
        powers = 2.0 ** (np.arange(SCORE_BITS) - SCORE_BITS // 2)
        for query in index_query:
            dimensions = rng.permutation(len(content))[:SCORE_BITS] + len(content) * rng.choice([2, 3], SCORE_BITS)
            query[dimensions, rng.permutation(content)[:SCORE_BITS]] = powers
        parts = {part.name: getattr(dense, part.name) for part in fields(dense)}
        return PageSparseAttention(**parts, layer=self, index_query=index_query, index_key=index_key)


@dataclass
class PageSparseAttention(Attention):
    """Two pages tie if they have the same best token. Where a kernel may take either, the KV head is not judged."""

    layer: PageSparseLayer = field(kw_only=True)
    index_query: np.ndarray = field(kw_only=True)
    index_key: np.ndarray = field(kw_only=True)

    def page_scores(self, sequence: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns [KV heads, positions, pages]. A page that is always read has infinity."""
        layer = self.layer
        weights = self.index_query.transpose(0, 2, 1) @ self.index_key
        scores = self.inputs[sequence[positions]] @ weights @ self.inputs[sequence].T
        scores[:, positions[:, None] < np.arange(len(sequence))] = -np.inf
        scores = np.maximum.reduceat(scores, np.arange(0, len(sequence), layer.page_tokens), axis=-1)
        pages = np.arange(scores.shape[-1])
        age = positions[:, None] // layer.page_tokens - pages
        scores[:, (age >= 0) & ((age < layer.last_pages) | (pages < layer.first_pages))] = np.inf
        return scores

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        has_a_choice = positions >= self.layer.top_pages * self.layer.page_tokens
        return super().conditions(sequence, positions) | {PAST_THE_TOP_K: has_a_choice}

    def adjust(self, scores: np.ndarray, sequence: np.ndarray, positions: np.ndarray, first: int) -> None:
        tokens = np.arange(scores.shape[-1])
        ranks = (-self.page_scores(sequence[tokens], positions)).argsort().argsort()
        is_unread = (ranks >= self.layer.top_pages)[..., tokens // self.layer.page_tokens]
        is_unread &= positions[:, None] >= tokens
        scores[is_unread.repeat(self.layer.group_size, axis=0)] = -np.inf

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares, variance = super().written(sequence, positions)
        top = self.layer.top_pages
        for start in range(np.searchsorted(positions, top * self.layer.page_tokens), len(positions), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            ascending = np.sort(self.page_scores(sequence, positions[rows]))
            is_tied = ascending[..., -top] == ascending[..., -top - 1]
            variance[:, rows] += UNJUDGED_VARIANCE * is_tied.repeat(self.layer.group_size, axis=0)[..., None]
        return shares, variance


class MiniMaxM3(Architecture):
    """Rotates the first half of a head. Under the root of the usual theta, that half turns as the oracle's does."""

    NAME = "MiniMaxM3SparseForCausalLM"
    MODEL_TYPE = "minimax_m3_vl"
    KINDS = (PageSparseLayer, AttentionLayer)
    HAS_TEXT_CONFIG = True
    norm_weight = 2.0**15  # Its norms multiply by 1 + weight. This weight is large enough to hide the 1.

    def config(self) -> Config:
        if self.model.kv_cache_dtype in PER_TOKEN_DTYPES:
            raise CannotMirror(f"vLLM has no {self.model.kv_cache_dtype} cache for its {PageSparseLayer.NAME}")
        sparse = the_only(self.model.of_kind(PageSparseLayer), "sparse layers")
        indexer = {
            "sparse_attention_freq": [int(layer == sparse) for layer in self.model.layers],
            "sparse_num_index_heads": sparse.kv_heads,
            "sparse_index_dim": SIZE,
            "sparse_block_size": sparse.page_tokens,
            "sparse_topk_blocks": sparse.top_pages,
            "sparse_init_block": sparse.first_pages,
            "sparse_local_block": sparse.last_pages,
        }
        rope = {"rope_theta": ROPE_THETA**0.5, "partial_rotary_factor": 0.5}
        return full_attention_keys(self.model) | {
            **rope,
            "rope_parameters": rope | {"rope_type": "default"},
            "sparse_attention_config": indexer,
            "moe_layer_freq": [0] * len(self.model.layers),
            "dense_intermediate_size": self.mlp_size,
            "hidden_act": "swigluoai",
        }

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        assert isinstance(mixer, Attention)
        # The oracle pairs the first quarter of a head with the third, and this architecture with the second.
        order = np.arange(SIZE).reshape(4, -1)[[0, 2, 1, 3]].ravel()
        normed = {"q": mixer.query[:, order], "k": mixer.key[:, order]}
        if isinstance(mixer, PageSparseAttention):
            normed |= {"index_q": mixer.index_query, "index_k": mixer.index_key}
        tensors = super().layer_tensors(mixer, output)
        for name, weights in normed.items():
            tensors[f"self_attn.{name}_proj.weight"] = self.reading(weights / self.norm_gain)
            tensors[f"self_attn.{name}_norm.weight"] = self.norm(SIZE)
        return tensors
