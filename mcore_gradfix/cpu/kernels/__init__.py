"""Transformer Engine's kernels in plain torch, under the names and signatures that it calls."""

import torch


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """GPU kernels accumulate in fp32, whatever the dtype they store."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def torch_dtype(te_dtype: object, default: torch.dtype) -> torch.dtype:
    if te_dtype is None:
        return default
    if isinstance(te_dtype, torch.dtype):
        return te_dtype
    from transformer_engine.pytorch.constants import TE_DType_To_Torch

    dtype: torch.dtype = TE_DType_To_Torch[te_dtype]
    return dtype


def refuse(kernel: str, **features: object) -> None:
    """Raise if a feature that only the GPU kernel has was asked for, rather than ignore it."""
    for feature, requested in features.items():
        if requested is not None and requested is not False:
            raise NotImplementedError(f"the CPU stack's {kernel} does not support {feature}")
