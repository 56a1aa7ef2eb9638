"""Muon's orthogonalisation, without the rounding of its iteration."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def orthogonalised(matrix: Tensor, polynomials: Iterable[Sequence[float]]) -> Tensor:
    """Newton-Schulz applies odd polynomials to the singular values, so this does it directly."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
    for coefficients in polynomials:
        values = sum(c * values ** (2 * n + 1) for n, c in enumerate(coefficients))
    whole: Tensor = left @ torch.diag_embed(values) @ right
    return whole.to(matrix.dtype)
