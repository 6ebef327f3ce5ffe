"""Linear layers on oneDNN-packed float32 weights. Half-precision results are rounded back."""

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

TYPICAL_BATCH_TOKENS = 16


def pack(model: torch.nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, LinearBase) and type(method) is UnquantizedLinearMethod:
            _pack_layer(layer)
            layer.weight.data = layer.weight.new_empty(()).expand(layer.weight.shape)
        elif isinstance(layer, ParallelLMHead) and type(method) is UnquantizedEmbeddingMethod:
            _pack_layer(layer)  # Its weight stays: the embedding may share it.


def _pack_layer(layer: torch.nn.Module) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data.float(), TYPICAL_BATCH_TOKENS)
    linear = torch.ops.mkldnn._linear_pointwise.default

    def apply(_: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return linear(x.float(), packed, None if bias is None else bias.float(), "none", [], "").to(x.dtype)

    layer.quant_method.apply = apply
