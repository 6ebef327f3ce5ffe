"""Mirrors DeepSeek's sparse attention: MLA whose queries read only the k tokens that an indexer ranks highest.

An index key spells its token in signs, and a query weighs them by signed powers of two. So scores are exact integers
even in fp8, and only copies of one token tie.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import ClassVar, Self

import numpy as np

from harness.kinds.base import Architecture, Built, CannotMirror, Config, Mixer, OnCpu, Size, Tensors, the_only, under
from harness.kinds.mla import DeepseekV3, LatentAttention, MlaLayer, deepseek_rope_keys, mla_keys
from harness.kinds.scales import add_peaks
from harness.kinds.tokens import CONTENT, NEXT_BANK, ONE, QUERY, READ_SIZE, VOCABULARY_SIZE, embedding

INDEX_SIZE = 128
TOP_K_STEP = 128  # vLLM's kernels take multiples of this.
DIGIT_BITS = 10  # One index head adds up this many signs. Hopper's fp8 products keep about 14 bits.
SPELLING_BITS = 2 * DIGIT_BITS
PEAK_GAIN = 4.0
SCALE_GROUP = 128  # fp8_ds_mla has a scale for each so many values of a latent.
ROWS_AT_ONCE = 128
UNJUDGED_VARIANCE = 2.0**24
# Later vLLMs round them to bfloat16 on Blackwell, and would then choose other tokens than the oracle.
EXACT_INDEX_SCORES = {"indexer_logits_dtype": "float32"}
PLAIN_CLASSES = ("MLAAttention", "DeepseekV32Attention")
PAST_THE_TOP_K = "context beyond the indexer's top k"


@dataclass(frozen=True)
class SparseMlaLayer(MlaLayer):
    """A layer without index heads reads the tokens that the last indexer before it chose."""

    NAME = "sparse MLA"
    COUNTS: ClassVar = {"heads": "query heads", "index_heads": "index heads"}
    ATTENTION_OPTIONS: ClassVar = EXACT_INDEX_SCORES

    top_k: int = field(kw_only=True)
    index_heads: int = field(kw_only=True)

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        indexer = getattr(built.module, "indexer", None)
        if not getattr(built.module, "use_sparse", False) or not hasattr(built.config, "index_topk"):
            return None
        if indexer and not _is_plain_index_cache(getattr(indexer, "k_cache", None)):
            return None
        sizes = cls.sizes_in(built)
        if not sizes:
            return None
        return cls(**sizes, top_k=built.config.index_topk, index_heads=indexer.n_head if indexer else 0)

    @classmethod
    def includes(cls, built: Built) -> bool:
        return _is_plain_index_cache(built.module)

    def leaves_out(self, built: Built) -> list[str]:
        name = built.module.classes[0]
        return [] if name in PLAIN_CLASSES else [f"what {name} adds to sparse MLA"]

    def cache_bytes(self, tokens: int, requests: int) -> int:
        return super().cache_bytes(tokens, requests) + tokens * (INDEX_SIZE + 4)

    def check(self) -> None:
        super().check()
        if not 0 < self.rope_size <= INDEX_SIZE // 2 or self.latent_size % SCALE_GROUP or self.index_heads == 1:
            sizes = f"a latent of {self.latent_size}, a rotary key of {self.rope_size}, {self.index_heads} index heads"
            raise CannotMirror(f"its sparse MLA has unusual sizes: {sizes}")

    def narrowed(self, size: Size) -> Self:
        layer = super().narrowed(size)
        if size.kv_heads:  # Compiled kernels take only the model's own number of index heads.
            layer = replace(layer, index_heads=min(self.index_heads, 2))
        if size.window:
            steps = max(size.window // 2 // TOP_K_STEP, 1)
            layer = replace(layer, top_k=min(self.top_k, steps * TOP_K_STEP))
        return layer

    def differences(self, small: Self) -> list[str]:
        notes = super().differences(small)
        if small.top_k != self.top_k:
            notes.append(f"the top {small.top_k} for {self.top_k} tokens, so that the indexer has to choose")
        return notes

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu("FLASHMLA_SPARSE", takes_float32=False)

    def factors(self, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        latent, from_latent = super().factors(rng)
        add_peaks(rng, latent.reshape(-1, SCALE_GROUP, READ_SIZE))
        from_latent[:, SCALE_GROUP - 1 :: SCALE_GROUP] = 0
        return latent, from_latent

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        dense = super().mixer(rng, architecture, earlier)
        assert isinstance(dense, LatentAttention)
        dense.query[: self.heads // 2, dense.rotary.turning] = 0
        if self.index_heads:
            indexer = Indexer.drawn(rng, self.top_k)
        else:
            assert isinstance(earlier[-1], SparseAttention)
            indexer = earlier[-1].indexer
        parts = {part.name: getattr(dense, part.name) for part in fields(dense)}
        return SparseAttention(**parts, indexer=indexer, index_heads=self.index_heads)


def _is_plain_index_cache(module: object) -> bool:
    """Says whether it keeps one fp8 key and its float32 scale for each token."""
    is_deepseeks = getattr(module, "classes", [""])[0] == "DeepseekV32IndexerCache"
    return is_deepseeks and getattr(module, "head_dim", None) == INDEX_SIZE + 4


@cache
def _spelling_columns() -> tuple[int, ...]:
    """Picks columns of the embedding whose signs together tell all tokens apart."""
    signs = embedding() > 0
    columns = list(range(NEXT_BANK.start, NEXT_BANK.stop))

    def spellings_with(column: int) -> int:
        return len(np.unique(signs[:, [*columns, column]] @ 2 ** np.arange(len(columns) + 1)))

    while len(columns) < SPELLING_BITS:
        unused = [column for column in range(CONTENT.start, CONTENT.stop) if column not in columns]
        columns.append(max(unused, key=spellings_with))
    assert spellings_with(ONE) == VOCABULARY_SIZE
    return tuple(columns)


@dataclass(frozen=True)
class Indexer:
    """A score's bit i is set where the key's sign in `key_columns[i]` equals the query's in `query_columns[i]`."""

    top_k: int
    key_columns: np.ndarray
    query_columns: np.ndarray

    @classmethod
    def drawn(cls, rng: np.random.RandomState, top_k: int) -> Self:
        query_columns = rng.permutation(range(CONTENT.start, CONTENT.stop))[:SPELLING_BITS]
        return cls(top_k, rng.permutation(_spelling_columns()), query_columns)

    def choose(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which tokens each position reads, and whether it reads only some of the copies of one token."""
        is_past = positions[:, None] >= np.arange(len(sequence))
        return self.best(sequence[positions], embedding()[:, self.key_columns][sequence], is_past)

    def best(self, tokens: np.ndarray, spellings: np.ndarray, is_past: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns which of the keys with these signs each token reads, and whether it splits a tie among them."""
        if len(spellings) <= self.top_k:
            return is_past, np.zeros(len(tokens), bool)
        powers = 2 ** np.arange(SPELLING_BITS, dtype=np.float32)
        scores = (embedding()[tokens][:, self.query_columns] * powers) @ spellings.T
        scores[~is_past] = -np.inf
        lowest = np.partition(scores, -self.top_k, axis=1)[:, -self.top_k, None]
        is_above = scores > lowest
        is_tied = (scores == lowest) & is_past
        room = self.top_k - is_above.sum(axis=1)
        chosen = is_above | (is_tied & (is_tied.cumsum(axis=1) <= room[:, None]))
        return chosen, is_tied.sum(axis=1) > room

    def key(self) -> np.ndarray:
        """Has a mean of 0 and a variance of 1, which LayerNorm leaves alone. Its last dimensions do not rotate."""
        signs = np.eye(READ_SIZE)
        half = signs[np.resize(self.query_columns, INDEX_SIZE // 2)]
        half[-SPELLING_BITS - 1 :] = signs[[ONE, *self.key_columns]]
        # One of these two is 0, by the token. The norm's weight enlarges the first, so keys differ in their scales.
        half[:2] = half[0] + half[1], half[0] - half[1]
        half[2:4] = 0
        return np.concatenate([-half, half])

    def queries(self, heads: int) -> tuple[np.ndarray, np.ndarray]:
        """Projects to the heads and to their weights. The first head scores the low bits, and the last the high."""
        query = np.zeros((heads, INDEX_SIZE, READ_SIZE))
        head_weights = np.zeros((heads, READ_SIZE))
        for head, bits in zip((0, -1), np.arange(SPELLING_BITS).reshape(2, -1), strict=True):
            query[head, bits - SPELLING_BITS, self.query_columns[bits]] = 2.0 ** np.arange(DIGIT_BITS)
            query[head, -SPELLING_BITS - 1, ONE] = 2.0**DIGIT_BITS  # No sum is then negative, and cut off by the ReLU.
            head_weights[head, ONE] = 2.0 ** (bits[0] - DIGIT_BITS)
        return query, head_weights

    def tensors(self, architecture: Architecture, heads: int) -> Tensors:
        query, head_weights = self.queries(heads)
        norm_weight = np.ones(INDEX_SIZE)
        norm_weight[INDEX_SIZE // 2] = PEAK_GAIN
        return {
            "wq_b.weight": query.reshape(-1, READ_SIZE),
            "wk.weight": architecture.reading(self.key()),
            "k_norm.weight": norm_weight,
            "k_norm.bias": np.zeros(INDEX_SIZE),
            "weights_proj.weight": architecture.reading(head_weights),
        }


@dataclass
class SparseAttention(LatentAttention):
    """A sound kernel may choose any among tied copies of a token, and their keys differ by their rotation.

    So the first half of the heads ignore the dimensions that turn. At a step with such a tie, only those are judged.
    """

    indexer: Indexer = field(kw_only=True)
    index_heads: int = field(kw_only=True)

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        return super().conditions(sequence, positions) | {PAST_THE_TOP_K: positions >= self.indexer.top_k}

    def adjust(self, scores: np.ndarray, sequence: np.ndarray, positions: np.ndarray, first: int) -> None:
        chosen, _ = self.indexer.choose(sequence[: scores.shape[-1]], positions)
        is_past = positions[:, None] >= np.arange(scores.shape[-1])
        scores[:, is_past & ~chosen] = -np.inf

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares, variance = super().written(sequence, positions)
        is_flat = embedding()[sequence[positions], QUERY.start] == 0
        for start in range(0, len(positions), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            _, splits_a_tie = self.indexer.choose(sequence[: positions[rows][-1] + 1], positions[rows])
            variance[self.heads // 2 :, rows] += UNJUDGED_VARIANCE * (splits_a_tie & ~is_flat[rows])[:, None]
        return shares, variance

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        """The queries' latent is the embedding itself."""
        tensors = super().tensors(architecture, output)
        del tensors["self_attn.q_proj.weight"]
        tensors["self_attn.q_a_proj.weight"] = architecture.reading(np.eye(READ_SIZE))
        tensors["self_attn.q_a_layernorm.weight"] = architecture.norm(READ_SIZE)
        tensors["self_attn.q_b_proj.weight"] = self.query.reshape(-1, READ_SIZE)
        if self.index_heads:
            tensors |= under("self_attn.indexer", self.indexer.tensors(architecture, self.index_heads))
        return tensors


class DeepseekV32(DeepseekV3):
    NAME = "DeepseekV32ForCausalLM"
    MODEL_TYPE = "deepseek_v32"
    KINDS = (SparseMlaLayer,)
    CUDA_CLASS = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"  # It writes its caches with Triton.

    def config(self) -> Config:
        layers = self.model.of_kind(SparseMlaLayer)
        first = layers[0]
        if not first.index_heads:
            raise CannotMirror("its first sparse MLA layer has no indexer")
        the_only([replace(layer, index_heads=layer.index_heads or first.index_heads) for layer in layers], "MLA layers")
        own_keys = {
            "q_lora_rank": READ_SIZE,
            "index_topk": first.top_k,
            "index_n_heads": first.index_heads,
            "index_head_dim": INDEX_SIZE,
            "index_topk_pattern": "".join("F" if layer.index_heads else "S" for layer in layers),
            "first_k_dense_replace": len(layers),
            "num_nextn_predict_layers": 0,
        }
        return mla_keys(first) | own_keys | deepseek_rope_keys([layer.rope for layer in layers])
