"""Muon, as its authors define it: on whole matrices, after the gradient has been clipped."""

import math

from torch import Tensor

from ..muon import orthogonalised

_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_KERNELS = ("zeropower_via_newtonschulz5", "zeropower_via_gram_newtonschulz")


def muon_update(grad: Tensor, momentum: Tensor, beta: float) -> Tensor:
    """With Nesterov's momentum, which it advances in place."""
    momentum.lerp_(grad, 1 - beta)
    rows, columns = grad.shape[-2:]
    return orthogonalised(grad.lerp(momentum, beta), [_COEFFICIENTS] * _ITERATIONS) * math.sqrt(
        max(1, rows / columns)
    )


def use_exact_kernels() -> None:
    """DeepSpeed's iterate in 16 bits, whose rounding would hide a small fault."""
    import deepspeed.runtime.zero.muon.original_muon as upstream

    def kernel(matrix: Tensor, steps: int) -> Tensor:
        return (
            orthogonalised(matrix, [_COEFFICIENTS] * steps) if matrix.isfinite().all() else matrix
        )

    vars(upstream).update(dict.fromkeys(_KERNELS, kernel))
