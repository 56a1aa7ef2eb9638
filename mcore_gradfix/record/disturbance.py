"""For the noise floor: move each element of the embeddings' output by one rounding step.

Every later rounding then falls another way, as it does on another layout. An element's own value
decides which way it moves, so replicas and recomputation agree, and no random number is drawn.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn

from ..frameworks.pytorch import local
from .file import UNIT_ROUNDOFF


class Disturbance:
    def __init__(self) -> None:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiled code calls no hook
        self.dtype: str | None = None
        """`None` until something has been disturbed."""
        self._first_layer: nn.Module | None = None

    def applies_to(self, module: nn.Module, args: Any, output: Any) -> bool:
        """To each layer that takes tokens, and to the first of all, which may take an image."""
        weights = [local(each) for each in module._parameters.values() if each is not None]
        if not (weights and isinstance(output, Tensor) and output.is_floating_point()):
            return False
        inputs = [local(each) for each in args if isinstance(each, Tensor)]
        if local(output).untyped_storage().data_ptr() in map(_address, (*weights, *inputs)):
            return False
        takes_tokens = bool(inputs) and not inputs[0].is_floating_point()
        if self._first_layer is None:
            self._first_layer = module
        return module is self._first_layer or takes_tokens

    def apply(self, output: Tensor, dtype: str) -> None:
        values = local(output).data
        exact = values.to(torch.promote_types(values.dtype, torch.float32))
        # Far down in its digits, so that neighbouring values go different ways.
        digits = exact.abs().clamp(min=1e-30).log2() * 10007
        way = torch.where(digits.frac().abs() < 0.5, 1.0, -1.0)
        values.copy_(exact + exact * way * UNIT_ROUNDOFF[dtype])
        self.dtype = dtype


def _address(tensor: Tensor) -> int | None:
    """A quantised weight has no storage of its own."""
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else None
