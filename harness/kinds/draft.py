"""Mirrors a draft model: one attention layer that shares the target's pool.

The layer is a copy of one of the target's, so the two models agree on some tokens and differ on the others.
An EAGLE or MTP head caches in slot i a mix of token i + 1 and the target's hidden state i, which still holds the
embedding of token i. A few dimensions come from that state, and the rest from the next token.
"""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from harness.kinds.attention import AttentionLayer
from harness.kinds.base import GATE, Architecture, Config, Tensors, under
from harness.kinds.decoders import Cwm, GraniteSwa, Llama
from harness.kinds.delta_net import Qwen35
from harness.kinds.mla import DeepseekV3
from harness.kinds.tokens import BANK_BITS, BANKS, CONTENT, NEXT_BANK, ONE, READ_SIZE, bank_bits, embedding

# A slot's dimensions FROM_STATE are the hidden state's dimensions IN_STATE. The two do not overlap, so a draft's own
# output can take the place of the target's hidden state.
IN_STATE = np.arange(CONTENT.start, CONTENT.start + 4)
FROM_STATE = IN_STATE + len(IN_STATE)


class Draft:
    """Is a model of its own, which caches plain tokens. The subclasses are heads on the target's hidden state."""

    METHOD: ClassVar[str] = "draft_model"
    TARGETS: ClassVar[tuple[type[Architecture], ...]] = (Llama, Cwm, GraniteSwa)
    TARGET_KEYS: ClassVar[Config] = {}  # What the target's config.json needs for it.
    hides_first_token = False  # Its slot 0 gets zeros for the next token.

    def __init__(self, target: Architecture, layer: int) -> None:
        """`layer` is the target's layer that it copies."""
        self.target = target
        self.layer = layer
        self.architecture = target
        copied = target.model.layers[layer]
        if isinstance(copied, AttentionLayer) and not isinstance(target, Qwen35):
            alone = replace(target.model, layers=(replace(copied, sinks=False),))
            self.architecture = Llama(alone, target.hidden_size, target.mlp_size)

    def slots(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the layer's input for each slot that these tokens fill."""
        return embedding()[tokens]

    def drafted_slots(self, tokens: np.ndarray, drafts: np.ndarray) -> np.ndarray:
        """Returns the inputs that follow those of `tokens`, when it goes on from its own drafts."""
        return embedding()[drafts]

    def config(self) -> Config:
        """Returns the keys in which its config.json differs from the one that its architecture has."""
        return {"num_hidden_layers": 1}

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        return self.architecture.tensors(embedded, [layer], output_head)


class Head(Draft):
    def mixing(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the projections of the next token's embedding and of the hidden state, whose sum is a slot."""
        of_token = np.eye(READ_SIZE, dtype=np.float32)
        of_state = np.zeros_like(of_token)
        of_token[FROM_STATE] = 0
        of_state[FROM_STATE, IN_STATE] = 1
        if self.hides_first_token:  # Every key needs this dimension for its constant.
            of_token[ONE] = 0
            of_state[ONE, ONE] = 1
        return of_token, of_state

    def joining(self, token_gain: float = 1, state_gain: float = 1) -> np.ndarray:
        """Returns both projections as one matrix, for inputs that norms have multiplied by these gains."""
        of_token, of_state = self.mixing()
        padding = (0, self.target.hidden_size - READ_SIZE)
        return np.hstack([np.pad(of_token / token_gain, padding), np.pad(of_state / state_gain, padding)])

    def mixed(self, tokens: np.ndarray, next_tokens: np.ndarray) -> np.ndarray:
        of_token, of_state = self.mixing()
        return embedding()[next_tokens] @ of_token.T + embedding()[tokens] @ of_state.T

    def slots(self, tokens: np.ndarray) -> np.ndarray:
        slots = self.mixed(tokens[:-1], tokens[1:])
        if self.hides_first_token:
            _, of_state = self.mixing()
            slots[0] = of_state @ embedding()[tokens[0]]
        return slots

    def drafted_slots(self, tokens: np.ndarray, drafts: np.ndarray) -> np.ndarray:
        return self.mixed(np.append(tokens[-1], drafts)[:-1], drafts)


class Eagle(Head):
    """Shares the target's embedding and output head."""

    METHOD = "eagle"

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        del layer["input_layernorm.weight"]
        return under("layers.0", layer) | {"fc.weight": self.joining()}


class Eagle3(Head):
    """Shows the next token to attention alone, so the hidden state stays that of the target's last token.

    Its MLP moves that state on to the next bank, with one neuron for each bank.
    """

    METHOD = "eagle3"
    TARGETS = (Llama, Cwm)
    TARGET_LAYERS = (0, 1)  # It reads the hidden states before these layers.

    def drafted_slots(self, tokens: np.ndarray, drafts: np.ndarray) -> np.ndarray:
        return self.mixed(np.full(len(drafts), tokens[-2]), drafts)

    def config(self) -> Config:
        return super().config() | {
            "intermediate_size": math.lcm(BANKS, self.target.mlp_size),
            "norm_before_residual": True,
            "eagle_aux_hidden_state_layer_ids": self.TARGET_LAYERS,
            "num_aux_hidden_states": len(self.TARGET_LAYERS),
        }

    def _counting_mlp(self) -> Tensors:
        gate, up, down = np.zeros((3, self.config()["intermediate_size"], self.target.hidden_size))
        banks = np.arange(BANKS)
        gate[banks, NEXT_BANK] = GATE * bank_bits(banks)
        gate[banks, ONE] = -GATE * (BANK_BITS - 1)
        up[banks, ONE] = 1 / GATE
        down[banks, NEXT_BANK] = bank_bits((banks + 1) % BANKS) - bank_bits(banks)
        return {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up, "mlp.down_proj.weight": down.T}

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        for name in ("q_proj", "k_proj", "v_proj"):
            layer[f"self_attn.{name}.weight"] = layer[f"self_attn.{name}.weight"] @ self.joining()
        is_embedding = np.arange(self.target.hidden_size) < READ_SIZE
        layer["hidden_norm.weight"] = self.architecture.norm() * is_embedding  # It forgets the last draft's logits.
        states = len(self.TARGET_LAYERS)
        return under("midlayer", layer | self._counting_mlp()) | {
            "fc.weight": np.tile(np.diag(is_embedding / states), states),
            "norm.weight": self.architecture.norm(),
            "lm_head.weight": output_head,
        }


class Mtp(Head):
    METHOD = "mtp"
    TARGET_KEYS: ClassVar[Config] = {"num_nextn_predict_layers": 1}
    hides_first_token = True


class ErnieMtp(Mtp):
    """Is the one MTP head of vLLM's that has a Llama layer."""

    TARGETS = (Llama,)

    def config(self) -> Config:
        return self.TARGET_KEYS | {"model_type": "ernie4_5_moe", "architectures": ["Ernie4_5_MoeForCausalLM"]}

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        return under("model.mtp_block.0", layer) | {
            "model.mtp_emb_norm.0.weight": self.architecture.norm(),
            "model.mtp_hidden_norm.0.weight": self.architecture.norm(),
            "model.mtp_linear_proj.0.weight": self.joining(),
            "model.embed_tokens.weight": embedded,
            "lm_head.weight": output_head,
        }


class DeepseekMtp(Mtp):
    TARGETS = (DeepseekV3,)

    def config(self) -> Config:
        return self.TARGET_KEYS | {"first_k_dense_replace": len(self.target.model.layers) + 1}

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        around_layer = {
            "enorm.weight": self.architecture.norm(),
            "hnorm.weight": self.architecture.norm(),
            "eh_proj.weight": self.joining(),
            "embed_tokens.weight": embedded,
            "shared_head.norm.weight": self.architecture.norm(),
            "shared_head.head.weight": output_head,
        }
        return under(f"model.layers.{len(self.target.model.layers)}", layer | around_layer)


class QwenMtp(Head):
    METHOD = "mtp"
    TARGETS = (Qwen35,)
    TARGET_KEYS: ClassVar[Config] = {"mtp_num_hidden_layers": 1}

    def config(self) -> Config:
        return self.TARGET_KEYS

    def tensors(self, embedded: np.ndarray, layer: Tensors, output_head: np.ndarray) -> Tensors:
        gain = self.architecture.norm_gain
        return under("mtp.layers.0", layer) | {
            "mtp.pre_fc_norm_embedding.weight": self.architecture.norm(),
            "mtp.pre_fc_norm_hidden.weight": self.architecture.norm(),
            "mtp.fc.weight": self.joining(gain, gain**2),
            "mtp.norm.weight": self.architecture.norm(),
            "model.embed_tokens.weight": embedded,
            "lm_head.weight": output_head / gain,
        }


DRAFTS = (Draft, Eagle, Eagle3, ErnieMtp, DeepseekMtp, QwenMtp)
METHODS = tuple(dict.fromkeys(draft.METHOD for draft in DRAFTS))


def draft_for(target: Architecture, method: str | None) -> Draft | None:
    """Returns the draft of this method, if there is one for the target. It needs a layer of full attention to copy."""
    if target.model.kv_cache_dtype != "auto":
        return None
    for draft in DRAFTS:
        if method == draft.METHOD and type(target) in draft.TARGETS:
            for index, layer in enumerate(target.model.layers):
                if not layer.state_elements and not getattr(layer, "window", None):
                    return draft(target, index)
    return None
