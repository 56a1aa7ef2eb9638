"""One activation, so that Transformer Engine's `LayerNormMLP` runs. Megatron has its own."""

from typing import Any

from torch import Tensor

from . import refuse


def relu(x: Tensor, quantizer: Any) -> Tensor:
    refuse("relu", quantization=quantizer)
    return x.relu()


def drelu(grad: Tensor, x: Tensor, quantizer: Any) -> Tensor:
    refuse("drelu", quantization=quantizer)
    return grad * (x > 0).view_as(grad)
