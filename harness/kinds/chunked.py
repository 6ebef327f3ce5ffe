"""Serves as Llama 4, without experts, the tracers that have chunked local attention."""

import numpy as np

from harness.kinds.attention import Attention
from harness.kinds.base import CannotMirror, Config, Layer, Mixer, Tensors, renamed, the_only
from harness.kinds.decoders import Decoder, full_attention_keys
from harness.kinds.rope import rope_keys


class Llama4(Decoder):
    NAME = "Llama4ForCausalLM"
    MODEL_TYPE = "llama4_text"
    CARRIES = ("chunk", "rope", "scaled")

    def config(self) -> Config:
        chunked = [layer for layer in self.layers if layer.chunk]
        if any(layer.rope and not layer.chunk for layer in self.layers):
            raise CannotMirror("it has scaled RoPE in layers without chunks")
        return {
            **full_attention_keys(self.model),
            **rope_keys([layer.rope for layer in chunked]),
            "attention_chunk_size": the_only([layer.chunk for layer in chunked], "chunked layers"),
            "no_rope_layers": [int(layer in chunked) for layer in self.layers],
            "use_qk_norm": False,
            "attn_scale": 0.0,
            "interleave_moe_layer_step": len(self.layers) + 1,
            "intermediate_size_mlp": self.mlp_size,
        }

    def rotates_in(self, layer: Layer) -> bool:
        return bool(getattr(layer, "chunk", None))

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        """Interleaves the two halves of each head, as this checkpoint's RoPE expects."""
        assert isinstance(mixer, Attention)
        tensors = super().layer_tensors(mixer, output)
        for name in ("self_attn.q_proj.weight", "self_attn.k_proj.weight"):
            halves = tensors[name].reshape(-1, 2, mixer.query.shape[1] // 2, self.hidden_size)
            tensors[name] = halves.transpose(0, 2, 1, 3).reshape(-1, self.hidden_size)
        return renamed(tensors, {"mlp.": "feed_forward."})
