"""The step of Megatron's Muon on one rank, in plain torch. Only its split of QKV stays its own."""

import math
from typing import Any

import torch
from torch import Tensor

from ....harness.muon import orthogonalised

_SCALES = {
    "spectral": lambda rows, columns: max(rows, columns),
    "shape_scaling": lambda rows, columns: max(1, rows / columns),
    "unit_rms_norm": lambda rows, columns: rows / columns,
}
"""Squared."""
_CYCLED = ("simple", "quintic", "aol")


def _polynomials(config: Any) -> list[tuple[float, ...]]:
    from emerging_optimizers.orthogonalized_optimizers.muon_utils import _COEFFICIENT_SETS

    kind, steps = getattr(config, "muon_coefficient_type", "quintic"), config.muon_num_ns_steps
    table = [*_COEFFICIENT_SETS[kind]]
    return [*(table * steps if kind in _CYCLED else table + table[-1:] * steps)[:steps]]


@torch.no_grad()
def step_in_plain_torch(muon: Any, config: Any) -> None:
    def scaled(matrix: Tensor, *_: Any, **__: Any) -> Tensor:
        scale = math.sqrt(_SCALES[config.muon_scale_mode](*matrix.shape[-2:]))
        return (
            orthogonalised(matrix, _polynomials(config))
            * scale
            * float(config.muon_extra_scale_factor)
        )

    muon.scaled_orthogonalize_fn, beta = scaled, config.muon_momentum
    looks_ahead = getattr(config, "muon_nesterov", getattr(config, "muon_use_nesterov", False))
    for group in muon.param_groups:
        for weight in group["params"]:
            momentum = muon.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - beta)
            direction = weight.grad.lerp(momentum, beta) if looks_ahead else momentum
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(muon.orthogonalize(weight, direction), alpha=group["lr"])
