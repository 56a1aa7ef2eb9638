"""Transformer Engine's layers with a norm in front, whose output the caller uses too."""

from typing import Any

import torch
import torch.distributed as dist
import transformer_engine.pytorch as te
from torch import Tensor
from torch.nn import functional

from ..harness.accelerator import on_device
from ..harness.layout import Layout
from ..harness.runs import Patches, Run
from .steps import compared, drawn

_TOKENS, _WIDTH = 8, 16
_ASKING = {"return_layernorm_output": True, "return_layernorm_output_gathered": True, "bias": False}


def with_its_norm(layout: Layout, patches: Patches, mlp: bool = False, split: bool = True) -> Run:
    """Against plain autograd. Under SP, a linear that is not `split` runs on its own tokens."""
    inputs, gain = drawn(_TOKENS, 1, _WIDTH), 1 + drawn(_WIDTH) / 4
    first, second = drawn(2 * _WIDTH, _WIDTH) / 4, drawn(1, _WIDTH, 2 * _WIDTH)[0] / 4
    uses = drawn(layout.tp, _TOKENS, 1, _WIDTH)  # each rank's own use of the norm's output
    gathers = layout.sp and split

    def in_torch() -> dict[str, Tensor]:
        leaves = inputs.clone().requires_grad_(), gain.clone().requires_grad_()
        normed = functional.layer_norm(leaves[0], (_WIDTH,), leaves[1])
        output = (normed @ first.T).relu() @ second.T if mlp else normed @ first.T
        loss = output.square().sum() + (normed * (uses if gathers else uses[0])).sum()
        return dict(zip(("input", "norm"), torch.autograd.grad(loss, leaves), strict=True))

    def in_the_engine() -> dict[str, Tensor]:
        def own(whole: Tensor, is_cut: bool, dim: int = 0) -> Tensor:
            return on_device(whole.chunk(layout.tp, dim)[dist.get_rank()] if is_cut else whole)

        layer = _layer(layout, mlp, split)
        weights = {"weight": own(first, split), "fc1_weight": own(first, split)}
        weights |= {"fc2_weight": own(second, split, 1), "layer_norm_weight": gain}
        for name, parameter in layer.named_parameters():
            parameter.data.copy_(weights.get(name, parameter))
        leaf = own(inputs, layout.sp).clone().requires_grad_()
        output, normed = layer(leaf)
        use = on_device(uses[dist.get_rank()]) if gathers else own(uses[0], layout.sp)
        loss = output.square().sum() + (normed * use).sum()
        of_input, of_gain = torch.autograd.grad(loss, (leaf, layer.layer_norm_weight))
        if layout.sp:
            dist.all_reduce(of_gain)
        return {"input": of_input, "norm": of_gain}

    return compared(in_the_engine, in_torch, layout, patches)


def _layer(layout: Layout, mlp: bool, split: bool) -> Any:
    ranks = {"tp_group": dist.group.WORLD, "sequence_parallel": layout.sp, **_ASKING}
    if not mlp:
        mode = "column" if split else None
        return te.LayerNormLinear(_WIDTH, 2 * _WIDTH, parallel_mode=mode, **ranks)
    return te.LayerNormMLP(_WIDTH, 2 * _WIDTH, activation="relu", set_parallel_mode=True, **ranks)
