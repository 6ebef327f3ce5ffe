"""Linear layers on packed weights, computed in float32. Half-precision results are rounded back."""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

TYPICAL_BATCH_TOKENS = 16
MAX_UNPACKED_ELEMENTS = 2**15  # Up to here, calling a packed kernel takes longer than the product.
FLOAT16_UNDERFLOW = 2.0**-25


def pack(model: torch.nn.Module, keeps_weights: bool = False) -> None:
    """The unpacked weights are freed, unless the model's own code may read them."""
    if not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        # An SSM layer keeps its convolution in a linear layer, as a weight with three axes.
        if isinstance(layer, LinearBase) and type(method) is UnquantizedLinearMethod and layer.weight.ndim == 2:
            _pack_layer(layer)
            if not keeps_weights:
                layer.weight.data = layer.weight.new_empty(()).expand(layer.weight.shape)
        elif isinstance(layer, ParallelLMHead) and type(method) is UnquantizedEmbeddingMethod:
            _pack_layer(layer)  # Its weight stays: the embedding may share it.


def _product(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Decoding is bound by reading weights, so those that came from a 16-bit checkpoint are stored in 16 bits."""
    if weight.numel() <= MAX_UNPACKED_ELEMENTS:
        return lambda x: torch.nn.functional.linear(x, weight)
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    if has_fbgemm and weight.half().float().sub_(weight).abs_().max() <= FLOAT16_UNDERFLOW:
        narrow = torch.ops.quantized.linear_prepack_fp16(weight, None)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, narrow)
    wide = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, wide, None, "none", [], "")


def _pack_layer(layer: torch.nn.Module) -> None:
    product = _product(layer.weight.data.float())

    def apply(_: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        result = product(x.float())
        return (result if bias is None else result + bias).to(x.dtype)

    layer.quant_method.apply = apply
