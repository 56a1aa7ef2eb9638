"""Let LoRA run on a linear layer with a fused norm, on Ascend with TENPU.

The adapter needs the norm's output. On an NPU, mcore-bridge gets it from the layer's `_rmsnorm` or
`_layernorm`, which MindSpeed's layer has and TENPU's lacks. For the length of the call the layer is
lent one, in plain torch, so the gradient does not rest on how TENPU returns that output.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    overridden,
    target,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._npu import MODULE, NO_NPU, has_npu

_CLASS = "LoraParallelLinear"
_FORWARD = f"{_CLASS}.forward"
_NORMS = {"LayerNorm": "_layernorm", "RMSNorm": "_rmsnorm"}


def _examine() -> Examination:
    if not has_npu():
        return NO_NPU
    if _runs_without_those_methods():
        return fixed("this release takes the norm's output from the layer's own call")
    return faulty("an adapter fails on a fused layer that has no method for its norm")


@trial_of(MODULE, _FORWARD)
def _runs_without_those_methods(forward: Any) -> bool:
    import torch

    class Fused:
        config = Blank(normalization="RMSNorm")
        return_layernorm_output = te_return_bias = False

        def __call__(self, x: Any) -> Any:
            return ((x, x) if self.return_layernorm_output else x), None

    with Trial(
        _FORWARD, TELayerNormColumnParallelLinear=Fused, is_torch_npu_available=lambda: True
    ) as trial:
        layer = trial.instance(target(MODULE, _CLASS), base_layer=Fused(), active_adapters=[])
        try:
            output, _ = trial.copy(forward)(layer, torch.ones(1))
        except RuntimeError as error:
            if _NORMS["RMSNorm"] in str(error):
                return False
            raise
        return bool(output == 1)


def _forward(context: Context, wrapped: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    base = layer.base_layer
    is_fused = isinstance(base, target(MODULE, "TELayerNormColumnParallelLinear"))
    if not is_fused or any(hasattr(base, name) for name in _NORMS.values()):
        return wrapped(layer, *args, **kwargs)
    if base.config.normalization not in _NORMS:
        context.stop(
            f"an adapter needs the output of {base.config.normalization}, which we cannot compute. "
            "Leave layers with a fused norm out of target_modules"
        )
        return wrapped(layer, *args, **kwargs)
    context.changed_in(
        layer, "of adapters given their fused norm's output (was a crash)", layer.parameters()
    )
    with (
        overridden(base, _NORMS[base.config.normalization], functools.partial(_norm, base)),
        overridden(base, "forward", functools.partial(_linear_alone, base, base.forward)),
    ):
        return wrapped(layer, *args, **kwargs)


def _linear_alone(base: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """mcore-bridge asks for the norm's output too, and then counts on being ignored."""
    with overridden(base, "return_layernorm_output", False):
        return forward(*args, **kwargs)


def _norm(base: Any, x: Any) -> Any:
    """In fp32 at least, as the fused kernel computes."""
    import torch

    config, wide = base.config, x.to(torch.promote_types(x.dtype, torch.float32))
    if config.normalization == "LayerNorm":
        wide = wide - wide.mean(-1, keepdim=True)
    eps = getattr(base, "eps", config.layernorm_epsilon)
    gain = base.layer_norm_weight.to(wide.dtype)
    if getattr(base, "zero_centered_gamma", config.layernorm_zero_centered_gamma):
        gain = gain + 1
    normed = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
    if config.normalization == "LayerNorm":
        normed = normed + base.layer_norm_bias
    return normed.to(x.dtype)


PATCH = Patch(
    name="lora_npu_fused_norm",
    fault="LoRA on linear_qkv and linear_fc1 crashes, for want of the fused norm's output",
    trigger="LoRA on an Ascend NPU with TENPU's linear layers, at any TP",
    harm=Harm.CRASH,
    upstream=("https://github.com/modelscope/mcore-bridge/pull/189",),
    package="mcore-bridge",
    affected=Releases("1.6.3", "1.6.5"),
    examine=_examine,
    hooks=(Hook(MODULE, _FORWARD, _forward),),
)
