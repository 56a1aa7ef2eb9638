"""Apex's `fused_weight_gradient_mlp_cuda`, which `gradient_accumulation_fusion` needs."""

from torch import Tensor

from . import widened


def wgrad_gemm_accum_fp32(x: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    main_grad.add_(widened(grad_output).flatten(0, -2).T @ widened(x).flatten(0, -2))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
