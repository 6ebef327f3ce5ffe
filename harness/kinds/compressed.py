"""Mirrors DeepSeek-V4's attention: a window of tokens, and one compressed row for every 4 or 128 tokens.

A row is both key and value. A compressor takes a softmax over its tokens for each channel. Here its position bias lets
one token win each channel, so rows are as exact as a token's own, and every token shows in some channels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from harness.kinds.attention import SCORE_SPREAD, UNIT, Attention, Weighed, projection
from harness.kinds.base import (
    NORM_DIVISOR,
    Architecture,
    Built,
    CannotMirror,
    Config,
    Layer,
    Mixer,
    OnCpu,
    Size,
    Tensors,
    Workers,
    check_split,
    constant,
    fewer,
    the_only,
    under,
)
from harness.kinds.mla import deepseek_rope_keys
from harness.kinds.rope import ROPE_THETA, RopeParameters, own_rotary, plain_rotary, rope_name, scaled_rope_of
from harness.kinds.scales import add_peaks
from harness.kinds.sparse_mla import (
    EXACT_INDEX_SCORES,
    INDEX_SIZE,
    PAST_THE_TOP_K,
    PEAK_GAIN,
    ROWS_AT_ONCE,
    SPELLING_BITS,
    TOP_K_STEP,
    UNJUDGED_VARIANCE,
    Indexer,
)
from harness.kinds.tokens import CONTENT, QUERY, READ_SIZE, embedding

ROW_SIZE = 512
ROPE_SIZE = 64  # At the end of a row.
SCALE_GROUP = 64
PEAKS = range(SCALE_GROUP - 1, ROW_SIZE - ROPE_SIZE, SCALE_GROUP)  # The channels that set their groups' scales.
INDEXED_RATIO = 4  # At this ratio a row also covers the tokens of the row before, and an indexer chooses among rows.
RATIOS = (1, INDEXED_RATIO, 128)
BLOCK_TOKENS = 256
GRAPH_TOKENS = 128 * 128 + BLOCK_TOKENS  # Past 128 rows at a ratio of 128, vLLM's lists of rows get wider.
INTERPRETED_TOP_K = 32
# Queries are normed without a weight, so they must be small and rows large. A row's peak is then fp8's largest number.
ROW_GAIN = 16.0
BIAS_STEP = 32.0  # Between two tokens of a channel. The lesser then adds nothing that float32 could hold.
# Only compressed rows have this in their first channel. Some queries seek them by it, and the others shun them.
COMPRESSED_MARK = 6.0
STREAMS = 4  # Of the hyper-connections. All of them carry the same.
EXPERTS = 4
PART_CLASSES = {"DeepseekV4Attention", "DeepseekV4IndexerCache", "CompressorStateCache"}
READS_COMPRESSED_ROWS = "context with a row of 128 compressed tokens"


@dataclass(frozen=True)
class CompressedLayer(Layer):
    """At a ratio of 1 it has only the window. The heads of a group share an output projection."""

    NAME = "compressed attention"
    COUNTS: ClassVar = {"heads": "query heads", "index_heads": "index heads"}
    ATTENTION_OPTIONS: ClassVar = EXACT_INDEX_SCORES

    heads: int
    groups: int
    window: int
    ratio: int
    top_k: int = 0  # Counts rows.
    index_heads: int = 0
    rope: RopeParameters | None = None  # The model's own, if it is scaled.

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        """Goes by the window's cache, which every such layer has."""
        attention = built.parent
        if "DeepseekV4SWACache" not in built.module.classes or attention.compress_ratio not in RATIOS:
            return None
        has_position_bias = hasattr(attention.compressor, "ape")
        is_usual = (attention.head_dim, attention.rope_head_dim) == (ROW_SIZE, ROPE_SIZE)
        if not is_usual or has_position_bias != (attention.compress_ratio > 1):
            return None
        layer = cls(attention.n_heads, attention.n_groups, attention.window_size, attention.compress_ratio)
        if indexer := attention.indexer:
            layer = replace(layer, top_k=indexer.topk_tokens, index_heads=indexer.n_head)
        rope = dict(scaled_rope_of(attention) or ())
        if rope.get("factor", 1) != 1:
            del rope["rope_dim"], rope["is_deepseek_v4"]
            layer = replace(layer, rope=tuple(rope.items()))
        return layer

    @classmethod
    def includes(cls, built: Built) -> bool:
        return not PART_CLASSES.isdisjoint(built.module.classes)

    def leaves_out(self, built: Built) -> list[str]:
        return ["the wider window within images"] if built.parent.max_image_tokens else []

    @property
    def head_groups(self) -> int:
        return self.groups

    def cache_bytes(self, tokens: int, requests: int) -> int:
        """While a chunk is computed, each of its tokens has a compressor's state of up to 4 rows in float32."""
        return (tokens + 2 * requests * BLOCK_TOKENS) * 20 * ROW_SIZE

    def check(self) -> None:
        super().check()
        if self.index_heads == 1:
            raise CannotMirror("its indexer has only one head")

    def check_workers(self, workers: Workers) -> None:
        check_split(self.groups, "groups of heads", workers.tp)

    def narrowed(self, size: Size) -> Self:
        layer = self
        if size.window:
            steps = max(size.window // 2 // INDEXED_RATIO // TOP_K_STEP, 1)
            layer = replace(layer, top_k=min(self.top_k, steps * TOP_K_STEP))
        if size.kv_heads:  # Compiled kernels take only the model's own index heads, and steps of TOP_K_STEP.
            layer = replace(layer, top_k=min(self.top_k, INTERPRETED_TOP_K), index_heads=min(self.index_heads, 2))
        if size.query_width:
            groups = fewer(self.groups, size.query_width // ROW_SIZE, size.workers.tp)
            layer = replace(layer, heads=groups, groups=groups)
        return layer

    def differences(self, small: Self) -> list[str]:
        notes = super().differences(small)
        if small.top_k != self.top_k:
            notes.append(f"the top {small.top_k} for {self.top_k} rows, so that the indexer has to choose")
        return notes

    def traits(self) -> dict[str, str]:
        return {"rope": rope_name(self.rope)} if self.rope else {}

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu(
            "FLASHMLA_SPARSE_DSV4",
            interpreted=True,
            takes_float32=False,
            max_tokens=2 * BLOCK_TOKENS + 32,
            pool_tokens=12 * BLOCK_TOKENS,  # Or a prompt's states would evict the prefixes that later ones reuse.
            graph_tokens=GRAPH_TOKENS,
        )

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        rotary = plain_rotary(ROW_SIZE, ROPE_SIZE, interleaved=True)
        if self.rope:
            rotary = own_rotary(self.rope, ROW_SIZE, architecture.model.max_tokens, last=ROPE_SIZE)
        query = projection(rng, self.heads, ROW_SIZE, QUERY, UNIT * SCORE_SPREAD / ROW_GAIN)
        query[:, 0] = np.eye(READ_SIZE)[QUERY.start]
        query[:, PEAKS] = 0
        is_read = np.ones((ROW_SIZE, 1), np.float32)
        is_read[[0, *PEAKS, *rotary.turning]] = (
            0  # An output is turned back, so its rotary part would depend on the query.
        )
        rows = _row_projection(rng, mark=0)[None]
        sinks = rng.randint(2, 6, self.heads).astype(np.float32)
        window = WindowOfRows(query, rows, rows, rotary, window=self.window, sinks=sinks, value_unit=is_read)
        if self.ratio == 1:
            return window
        halves = 2 if self.ratio == INDEXED_RATIO else 1
        compressor = Compressor.drawn(rng, self.ratio, [_row_projection(rng, COMPRESSED_MARK) for _ in range(halves)])
        index = RowIndex.drawn(rng, self) if self.index_heads else None
        return CompressedAttention(window, compressor, index)


def _row_projection(rng: np.random.RandomState, mark: float) -> np.ndarray:
    """Draws [ROW_SIZE, READ_SIZE]. Each group of channels has a peak, and so a scale, that depends on the token."""
    weights = projection(rng, 1, ROW_SIZE, CONTENT, UNIT)[0]
    add_peaks(rng, weights[:-ROPE_SIZE].reshape(-1, SCALE_GROUP, READ_SIZE))
    weights[0] = constant((), mark)
    return ROW_GAIN * weights


@dataclass(frozen=True)
class Compressor:
    """Holds [halves, size, READ_SIZE] and [halves * ratio, size]. The first of two halves is for earlier tokens."""

    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def drawn(cls, rng: np.random.RandomState, ratio: int, halves: Sequence[np.ndarray]) -> Self:
        """Lets each token win as many channels as any other."""
        span = len(halves) * ratio
        ranks = (np.arange(span)[:, None] + rng.permutation(len(halves[0]))) % span
        return cls(np.array(halves, np.float32), BIAS_STEP * ranks)

    @property
    def ratio(self) -> int:
        return len(self.bias) // len(self.weights)

    def rows(self, sequence: np.ndarray) -> np.ndarray:
        """Returns [complete rows, size], before they are rotated."""
        earlier = len(self.bias) - self.ratio
        starts = self.ratio * np.arange(len(sequence) // self.ratio)[:, None] - earlier
        winners = np.where(starts < 0, earlier + self.bias[earlier:].argmax(axis=0), self.bias.argmax(axis=0))
        channels = np.arange(self.bias.shape[1])
        by_token = embedding() @ self.weights.transpose(0, 2, 1)
        return by_token[winners // self.ratio, sequence[starts + winners], channels]

    def tensors(self, architecture: Architecture, gain: float) -> Tensors:
        """Leaves the `gain` to the norm's weight, since the norm would notice large inputs."""
        weights = architecture.reading(self.weights / gain)
        return {
            "wkv.weight": weights,
            "wgate.weight": np.zeros_like(weights),
            "ape": np.hstack(np.split(self.bias, len(self.weights))),
            "norm.weight": gain * architecture.norm(self.bias.shape[1]),
        }


@dataclass(frozen=True)
class RowIndex:
    """Is sparse MLA's indexer over rows, whose signs come from several tokens. Its channels are in reverse order."""

    indexer: Indexer
    compressor: Compressor
    heads: int

    @classmethod
    def drawn(cls, rng: np.random.RandomState, layer: CompressedLayer) -> Self:
        indexer = Indexer.drawn(rng, layer.top_k)
        key = indexer.key()
        key[INDEX_SIZE // 2] *= PEAK_GAIN
        return cls(indexer, Compressor.drawn(rng, layer.ratio, [key[::-1]] * 2), layer.index_heads)

    def spellings(self, sequence: np.ndarray) -> np.ndarray:
        return self.compressor.rows(sequence)[:, SPELLING_BITS - 1 :: -1]

    def tensors(self, architecture: Architecture) -> Tensors:
        query, head_weights = self.indexer.queries(self.heads)
        return under("compressor", self.compressor.tensors(architecture, gain=1)) | {
            "wq_b.weight": query[:, ::-1].reshape(-1, READ_SIZE),
            "weights_proj.weight": architecture.reading(head_weights),
        }


class WindowOfRows(Attention):
    """Attends to the tokens of the window. The queries' latent is the embedding itself."""

    @property
    def typical_output(self) -> float:
        return ROW_GAIN

    def queries_of(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Norms each head. With the softmax scale in it, the sum of its squares is their mean without."""
        queries = super().queries_of(tokens, positions)
        return queries / np.sqrt(1 + np.square(queries).sum(axis=-1, keepdims=True))

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        """Each group of heads writes to dimensions of its own, so the second output projection only adds zeros."""
        groups = architecture.config()["o_groups"]
        assert self.sinks is not None
        return {
            "wq_a.weight": architecture.reading(np.eye(READ_SIZE)),
            "q_norm.weight": architecture.norm(READ_SIZE),
            "wq_b.weight": NORM_DIVISOR * self.query.reshape(-1, READ_SIZE),
            "wkv.weight": architecture.reading(self.key / ROW_GAIN),
            "kv_norm.weight": ROW_GAIN * architecture.norm(ROW_SIZE),
            "attn_sink": self.sinks,
            "wo_a.weight": np.vstack(np.hsplit(output, groups)),
            "wo_b.weight": np.tile(np.eye(len(output)), groups),
        }


@dataclass
class CompressedAttention(Mixer):
    """Takes one softmax over the window and the complete rows. A step whose top k splits a tie is not judged here."""

    window: WindowOfRows
    compressor: Compressor
    index: RowIndex | None

    @property
    def heads(self) -> int:
        return self.window.heads

    @property
    def output_size(self) -> int:
        return ROW_SIZE

    @property
    def typical_output(self) -> float:
        return ROW_GAIN

    def read_out(self, weights: np.ndarray) -> None:
        self.window.read_out(weights)
        self.readout = self.window.readout

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        rows = (positions + 1) // self.compressor.ratio
        if self.index:
            return {PAST_THE_TOP_K: rows > self.index.indexer.top_k}
        return {READS_COMPRESSED_ROWS: rows > 0}

    def _weighed(self, sequence: np.ndarray, positions: np.ndarray, splits_a_tie: np.ndarray) -> Iterator[Weighed]:
        """Fills in `splits_a_tie` as it goes."""
        window = self.window
        rows = self.compressor.rows(sequence)
        starts = self.compressor.ratio * np.arange(len(rows))
        row_keys = window.rotary.apply(rows.take(window.rotary.order, axis=1), starts)
        row_terms = rows @ self.readout
        spellings = self.index.spellings(sequence) if self.index else rows
        for start in range(0, len(positions), ROWS_AT_ONCE):
            steps = slice(start, start + ROWS_AT_ONCE)
            here = positions[steps]
            is_read = here[:, None] >= starts + self.compressor.ratio - 1
            if self.index:
                is_read, splits_a_tie[steps] = self.index.indexer.best(sequence[here], spellings, is_read)
            tokens = np.arange(window.oldest(here[0]), here[-1] + 1)
            keys = np.concatenate([window.keys(sequence[: here[-1] + 1], tokens[0])[0], row_keys])
            terms = np.concatenate([window.term_table[:, sequence[tokens]], row_terms], axis=1)
            # To the window's mask, a row that is read is as new as the query, and any other is yet to come.
            ages = np.hstack([here[:, None] - tokens, np.where(is_read, 0, -1)])
            weights = window.softmax(window.queries_of(sequence[here], here) @ keys.T, ages)
            yield steps, weights, terms, np.square(terms)

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        splits_a_tie = np.zeros(len(positions), bool)
        shares, variance = self.window.summed(sequence, positions, self._weighed(sequence, positions, splits_a_tie))
        return shares, variance + UNJUDGED_VARIANCE * splits_a_tie[:, None]

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        tensors = self.window.tensors(architecture, output)
        tensors |= under("compressor", self.compressor.tensors(architecture, ROW_GAIN))
        if self.index:
            tensors |= under("indexer", self.index.tensors(architecture))
        return tensors


class DeepseekV4(Architecture):
    """Has DeepSeek's own names for the tensors. Its experts are zero."""

    NAME = "DeepseekV4ForCausalLM"
    MODEL_TYPE = "deepseek_v4"
    KINDS = (CompressedLayer,)
    CARRIES = ("rope",)
    CUDA_CLASS = "vllm.models.deepseek_v4.nvidia.model:DeepseekV4ForCausalLM"

    @property
    def hidden_size(self) -> int:
        """Rounds up to the threads of the hyper-connections' kernels."""
        return math.ceil(self.least_hidden_size / 256) * 256

    @property
    def expert_size(self) -> int:
        return 8 * self.mlp_size

    def config(self) -> Config:
        layers = self.model.of_kind(CompressedLayer)
        heads, groups, window = the_only([(each.heads, each.groups, each.window) for each in layers], "layers")
        indexed = max(layers, key=lambda layer: layer.index_heads)
        rope = deepseek_rope_keys([layer.rope for layer in layers if layer.ratio > 1])
        return rope | {
            "max_position_embeddings": max(self.model.max_tokens, GRAPH_TOKENS),
            "num_attention_heads": heads,
            "num_key_value_heads": 1,
            "head_dim": ROW_SIZE,
            "qk_rope_head_dim": ROPE_SIZE,
            "q_lora_rank": READ_SIZE,
            "o_groups": groups,
            "o_lora_rank": self.hidden_size,
            "sliding_window": window,
            "compress_ratios": [layer.ratio if layer.ratio > 1 else 0 for layer in layers],
            "rope_theta": ROPE_THETA,
            "compress_rope_theta": rope.get("rope_theta", ROPE_THETA),
            "index_topk": indexed.top_k or TOP_K_STEP,
            "index_n_heads": indexed.index_heads,
            "index_head_dim": INDEX_SIZE,
            "hc_mult": STREAMS,
            "hc_eps": 1e-6,
            "hc_sinkhorn_iters": 2,
            "intermediate_size": self.expert_size,
            "moe_intermediate_size": self.expert_size,
            "n_routed_experts": EXPERTS,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "num_hash_layers": 0,
            "num_nextn_predict_layers": 0,
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "swiglu_limit": 10.0,
        }

    def _connection(self, name: str, mixes: int, scales: int) -> Tensors:
        """Takes the mean of the streams. After a layer, it adds the layer's output to that mean in each of them."""
        base = np.zeros(mixes)
        base[:STREAMS] = -math.log(STREAMS - 1)
        weights = np.zeros((mixes, STREAMS * self.hidden_size))
        return {f"{name}_fn": weights, f"{name}_base": base, f"{name}_scale": np.ones(scales)}

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        tensors = under("attn", mixer.tensors(self, output))
        for part in ("attn", "ffn"):
            tensors[f"{part}_norm.weight"] = self.norm()
            tensors |= self._connection(f"hc_{part}", mixes=STREAMS * (STREAMS + 2), scales=3)
        tensors["ffn.gate.weight"] = np.zeros((EXPERTS, self.hidden_size))
        tensors["ffn.gate.bias"] = np.zeros(EXPERTS)
        zeros = np.zeros((self.expert_size, self.hidden_size))
        for expert in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
            tensors |= under(f"ffn.{expert}", {"w1.weight": zeros, "w2.weight": zeros.T, "w3.weight": zeros})
        return tensors

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        tensors = {"embed.weight": embedding, "norm.weight": self.norm(), "head.weight": output_head}
        for index, layer in enumerate(layers):
            tensors |= under(f"layers.{index}", layer)
        return tensors | self._connection("hc_head", mixes=STREAMS, scales=1)
