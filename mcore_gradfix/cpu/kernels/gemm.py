"""Matrix products, in cuBLAS's column-major convention: the result is `op(b) @ op(a)`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import refuse, torch_dtype, widened


def _product(a: Tensor, transa: bool, b: Tensor, transb: bool) -> Tensor:
    right = a.flatten(0, -2).T if transa else a.flatten(0, -2)
    left = b.flatten(0, -2).T if transb else b
    if left.shape[-1] != right.shape[0]:
        # The GPU kernel's first words, which users search for.
        raise RuntimeError(f"GEMM not possible: {list(left.shape)} @ {list(right.shape)}")
    return widened(left) @ widened(right)


def _bias_grad(grad_output: Tensor) -> Tensor:
    return widened(grad_output).flatten(0, -2).sum(0)


def _store(result: Tensor, out: Tensor, keep: float) -> Tensor:
    result = result.view_as(out)
    # Fresh outputs may hold NaN, which a zero weight would not remove.
    out.data.copy_(result + keep * out if keep else result)
    return out


def generic_gemm(
    a: Tensor,
    transa: bool,
    b: Tensor,
    transb: bool,
    out: Tensor | None,
    quantizer: Any,
    out_dtype: Any,
    bias: Tensor | None,
    bias_dtype: Any,
    gelu: bool,
    gelu_input: Tensor | None,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    *,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Tensor, Tensor | None, None, None]:
    """Adds `bias` going forward; with `grad`, returns the bias's gradient instead."""
    refuse("generic_gemm", quantization=quantizer, gelu=gelu, overlap=comm_overlap)
    result = alpha * _product(a, transa, b, transb)
    bias_grad = None
    if bias is not None and bias.numel():
        if grad:
            bias_grad = _bias_grad(b).to(bias.dtype)
        else:
            result = result + bias
    if out is None:
        return result.to(torch_dtype(out_dtype, b.dtype)), bias_grad, None, None
    keep = (1.0 if beta is None else beta) if accumulate else 0.0
    return _store(result, out, keep), bias_grad, None, None


def te_general_grouped_gemm(
    a: Sequence[Tensor],
    transa: bool,
    b: Sequence[Tensor],
    transb: bool,
    out: Sequence[Tensor],
    out_dtype: Any,
    m_splits: Sequence[int],
    bias: Sequence[Tensor],
    bias_dtype: Any,
    single_output: bool,
    gelu_input: Sequence[Tensor],
    grad: bool,
    workspaces: Sequence[Tensor],
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    sm_count: int,
) -> Sequence[Tensor]:
    """One product for each expert. With `grad`, `bias` receives the biases' gradients."""
    refuse("te_general_grouped_gemm", gelu=any(tensor.numel() for tensor in gelu_input))
    outputs = out[0].data.flatten(0, -2).split(list(m_splits)) if single_output else out
    for a_i, b_i, out_i, bias_i in zip(a, b, outputs, bias, strict=True):
        result = _product(a_i, transa, b_i, transb)
        if bias_i.numel():
            if grad:
                bias_i.copy_(_bias_grad(b_i))
            else:
                result = result + bias_i
        _store(result, out_i, float(accumulate))
    return bias
