"""Gradients that no trainer reported, such as a closed form's, as the harness takes them."""

import math

import torch.distributed as dist
from torch import Tensor

from mcore_gradfix.compare.step import Step


def step_of(grads: dict[str, Tensor]) -> Step:
    """Its loss is zero, as it is on the side that it is compared with."""
    norm = math.hypot(*(float(grad.double().norm()) for grad in grads.values()))
    return Step(dist.get_rank() if dist.is_initialized() else 0, 0.0, norm, grads)
