"""Mirrors multi-head latent attention, which is attention with factored keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from harness.kinds.attention import SCORE_SPREAD, UNIT, Attention, add_offset, projection
from harness.kinds.base import (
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
    added,
    check_split,
    fewer,
    the_only,
)
from harness.kinds.rope import RopeParameters, own_rotary, plain_rotary, rope_keys, rope_name, scaled_rope_of, yarn_gain
from harness.kinds.tokens import CONTENT, QUERY, READ_SIZE, sparse_signs

MAX_HEAD_GROUPS = 4


@dataclass(frozen=True)
class MlaLayer(Layer):
    """A token caches one latent and one rotary key for all heads."""

    NAME = "MLA"
    COUNTS: ClassVar = {"heads": "query heads"}

    heads: int
    latent_size: int
    rope_size: int
    nope_size: int
    value_size: int
    rope: RopeParameters | None = added(None)  # The model's own, if it is scaled.

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        sizes = cls.sizes_in(built)
        if not sizes or getattr(built.module, "use_sparse", False):
            return None
        return cls(**sizes)

    @staticmethod
    def sizes_in(built: Built) -> dict[str, Any] | None:
        """Returns this class's fields, if the module caches a latent for every token."""
        module = built.module
        is_latent = hasattr(module, "kv_lora_rank") and hasattr(module, "qk_rope_head_dim")
        if not is_latent or built.window:
            return None
        return {
            "heads": module.num_heads,
            "latent_size": module.kv_lora_rank,
            "rope_size": module.qk_rope_head_dim,
            "nope_size": module.qk_nope_head_dim,
            "value_size": module.v_head_dim,
            "rope": scaled_rope_of(built.parent),
        }

    @property
    def head_groups(self) -> int:
        return math.gcd(self.heads, MAX_HEAD_GROUPS)

    def cache_bytes(self, tokens: int, requests: int) -> int:
        return 2 * tokens * (self.latent_size + self.rope_size)

    def check_workers(self, workers: Workers) -> None:
        check_split(self.heads, "query heads", workers.tp)

    def narrowed(self, size: Size) -> Self:
        if not size.query_width:
            return self
        most = max(size.query_width // self.latent_size, 2)
        return replace(self, heads=fewer(self.heads, most, size.workers.tp))

    def traits(self) -> dict[str, str]:
        return {"rope": rope_name(self.rope)} if self.rope else {}

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu("TRITON_MLA", takes_float32=False, max_tokens=1152)  # It splits a sequence from 1,024 on.

    def factors(self, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
        """Draws the projection of the embedding to the latent, and that of the latent to all keys and values."""
        latent = UNIT * sparse_signs(rng, self.latent_size, CONTENT, READ_SIZE)
        outputs = self.heads * (self.nope_size + self.value_size)
        return latent, sparse_signs(rng, outputs, slice(0, self.latent_size), self.latent_size, terms=4) / 2

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        head_size = self.nope_size + self.rope_size
        per_head = self.nope_size + self.value_size
        latent, from_latent = self.factors(rng)
        expanded = (from_latent @ latent).reshape(self.heads, per_head, READ_SIZE)
        rope_key = projection(rng, 1, self.rope_size, CONTENT, UNIT).repeat(self.heads, axis=0)
        query = projection(rng, self.heads, head_size, QUERY, UNIT * SCORE_SPREAD)
        key = np.concatenate([expanded[:, : self.nope_size], rope_key], axis=1)
        model = architecture.model
        rotary = plain_rotary(head_size, self.rope_size * architecture.rotates, interleaved=True)
        if self.rope:
            rotary = own_rotary(self.rope, head_size, model.max_tokens, last=self.rope_size)
        if rotary.leaves_alone(head_size - 1, model.max_tokens):
            add_offset(query, key, [head_size - 2, head_size - 1])
        mixer = LatentAttention(
            query,
            key,
            value=expanded[:, self.nope_size :],
            rotary=rotary,
            kv_cache_dtype=model.kv_cache_dtype,
            softmax_scale=architecture.softmax_scale(self, head_size),
            layer=self,
            latent=latent,
            from_latent=from_latent,
        )
        mixer.fit_to_cache(model, earlier, may_ignore_rotation=False)
        return mixer


@dataclass
class LatentAttention(Attention):
    """Its `key` and `value` are expanded for each head. A latent is exact in every cache dtype."""

    layer: MlaLayer = field(kw_only=True)
    latent: np.ndarray = field(kw_only=True)
    from_latent: np.ndarray = field(kw_only=True)

    def cached_keys(self, keys: np.ndarray) -> np.ndarray:
        turned = slice(2 * len(self.rotary.frequencies))
        keys[..., turned] = super().cached_keys(keys[..., turned])
        return keys

    def cached_values(self, values: np.ndarray) -> np.ndarray:
        return values

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        cached = np.concatenate([self.latent, self.key[0, self.layer.nope_size :]])
        return {
            "self_attn.q_proj.weight": architecture.reading(self.query),
            "self_attn.kv_a_proj_with_mqa.weight": architecture.reading(cached),
            "self_attn.kv_a_layernorm.weight": architecture.norm(len(self.latent)),
            "self_attn.kv_b_proj.weight": self.from_latent,
            "self_attn.o_proj.weight": output,
        }


def mla_keys(layer: MlaLayer) -> Config:
    return {
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.heads,
        "kv_lora_rank": layer.latent_size,
        "q_lora_rank": None,
        "qk_rope_head_dim": layer.rope_size,
        "qk_nope_head_dim": layer.nope_size,
        "v_head_dim": layer.value_size,
    }


def deepseek_rope_keys(of_layers: Sequence[RopeParameters | None]) -> Config:
    """Returns the config for DeepSeek's YaRN. vLLM takes any scaled RoPE of this architecture for that."""
    keys = rope_keys(of_layers)
    if keys and keys["rope_parameters"]["rope_type"] != "deepseek_yarn":
        raise CannotMirror("its MLA has another RoPE than DeepSeek's")
    if keys:
        keys["rope_parameters"]["rope_type"] = "yarn"
    return keys


class DeepseekV3(Architecture):
    NAME = "DeepseekV3ForCausalLM"
    MODEL_TYPE = "deepseek_v3"
    KINDS: ClassVar[tuple[type[Layer], ...]] = (MlaLayer,)
    # It has no scales, since vLLM 0.30 and 0.36 drop those of a checkpoint for MLA while they rename its tensors.
    CARRIES: ClassVar[tuple[str, ...]] = ("rope",)

    def config(self) -> Config:
        layers = self.model.of_kind(MlaLayer)
        without_experts = {"first_k_dense_replace": len(layers), "num_nextn_predict_layers": 0}
        rope = deepseek_rope_keys([layer.rope for layer in layers])
        return mla_keys(the_only(layers, "MLA layers")) | without_experts | rope

    def softmax_scale(self, layer: Layer, head_size: int) -> float:
        rope = dict(getattr(layer, "rope", None) or ())
        return head_size**-0.5 * yarn_gain(rope.get("factor", 1), rope.get("mscale_all_dim", 0)) ** 2
