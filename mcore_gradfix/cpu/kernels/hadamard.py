"""The rotation that DeepSeek sparse attention's indexer takes from fast-hadamard-transform."""

from torch import Tensor

from . import widened


def rotate_activation(x: Tensor) -> Tensor:
    """By the orthogonal Walsh-Hadamard matrix. The GPU kernel is called for bf16 only."""
    width, wide = x.shape[-1], widened(x)
    if width & (width - 1):
        raise NotImplementedError(f"the CPU stack's Hadamard rotation has no width of {width}")
    matrix, pair = wide.new_ones(1, 1), wide.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < width:
        matrix = pair.kron(matrix)
    rotated: Tensor = wide @ matrix * width**-0.5
    return rotated.to(x.dtype)
