"""Muon, as its authors define it: on whole matrices, after the gradient has been clipped."""

import math

import torch
from torch import Tensor

_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_KERNELS = ("zeropower_via_newtonschulz5", "zeropower_via_gram_newtonschulz")


def orthogonalised(matrix: Tensor, steps: int = _ITERATIONS) -> Tensor:
    """Newton-Schulz applies a polynomial to the singular values, so this does it directly."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
    for _ in range(steps):
        values = sum(c * values ** (2 * n + 1) for n, c in enumerate(_COEFFICIENTS))
    whole: Tensor = left @ torch.diag_embed(values) @ right
    return whole.to(matrix.dtype)


def muon_update(grad: Tensor, momentum: Tensor, beta: float) -> Tensor:
    """With Nesterov's momentum, which it advances in place."""
    momentum.lerp_(grad, 1 - beta)
    rows, columns = grad.shape[-2:]
    return orthogonalised(grad.lerp(momentum, beta)) * math.sqrt(max(1, rows / columns))


def use_exact_kernels() -> None:
    """DeepSpeed's iterate in 16 bits, whose rounding would hide a small fault."""
    import deepspeed.runtime.zero.muon.original_muon as upstream

    def kernel(matrix: Tensor, steps: int) -> Tensor:
        return orthogonalised(matrix, steps) if matrix.isfinite().all() else matrix

    vars(upstream).update(dict.fromkeys(_KERNELS, kernel))
