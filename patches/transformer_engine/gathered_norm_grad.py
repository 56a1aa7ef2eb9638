"""Keep the gradient of a norm's output that a fused layer returns gathered over the sequence.

Asked for `return_layernorm_output_gathered`, `LayerNormLinear` drops that output's gradient in its
backward pass. `LayerNormMLP` does so when it overlaps its backward pass with communication. Here
the layer returns its own shard, whose gradient it keeps, and the shard is gathered outside it. That
takes one more all-gather and one more reduce-scatter.

From Megatron-Bridge 0.6, `sequence_parallel_input_regather` also avoids the fault.
"""

from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    defined,
    fixed,
    is_as_measured,
    overridden,
    parameter_names,
    target,
    unknown,
)
from mcore_gradfix.patching.autograd import with_backward

_LINEAR = "transformer_engine.pytorch.module.layernorm_linear"
_MLP = "transformer_engine.pytorch.module.layernorm_mlp"
_GATHERED = "return_layernorm_output_gathered"
# The backward pass of 1.9 to 2.3, which adds that gradient before its reduce-scatter.
_ADDING_IT = (
    *("c2c07882ad-a0af9f", "d67e050ba1-a0af9f", "de74b201cc-a0af9f", "484aa176fc-a0af9f"),
    *("45bedcb72a-a0af9f", "f6ec8a26d2-069ccc", "4312d52e84-8f7532", "530c04d71c-8f7532"),
)


def _examine() -> Examination:
    """Other vendors ship packages of this name."""
    if {_GATHERED, "kwargs"} & {*parameter_names(defined(_LINEAR, "LayerNormLinear.__init__"))}:
        return unknown("only a backward pass on several ranks would tell")
    return fixed(f"its layers do not take {_GATHERED}")


def _asks_for_it_gathered(layer: Any) -> bool:
    if not (getattr(layer, _GATHERED, False) and layer.return_layernorm_output):
        return False
    import torch

    return torch.is_grad_enabled()


def _linear(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _asks_for_it_gathered(layer):
        return wrapped(layer, *args, **kwargs)
    gathers = layer.sequence_parallel and layer.parallel_mode == "column"
    if gathers and _adds_it_before_its_reduce_scatter() and not _overlaps(layer):
        return wrapped(layer, *args, **kwargs)
    return _from_the_shard(context, layer, gathers, lambda: wrapped(layer, *args, **kwargs))


def _mlp(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (_asks_for_it_gathered(layer) and layer.sequence_parallel and _overlaps(layer)):
        return wrapped(layer, *args, **kwargs)
    return _from_the_shard(context, layer, True, lambda: wrapped(layer, *args, **kwargs))


def _adds_it_before_its_reduce_scatter() -> bool:
    backward = (_LINEAR, "_LayerNormLinear.backward")
    return target(*backward) is not None and is_as_measured(*backward, *_ADDING_IT)


def _overlaps(layer: Any) -> bool:
    """The reduce-scatter is then a part of a matrix product, and nothing is added before it."""
    return any(getattr(layer, name, False) for name in ("ub_overlap_rs_dgrad", "ub_bulk_wgrad"))


def _from_the_shard(context: Context, layer: Any, gathers: bool, run: Callable[[], Any]) -> Any:
    from transformer_engine.pytorch import distributed

    with overridden(layer, _GATHERED, False):
        *others, shard = run()
    context.note("kept the gradient of a norm's gathered output (was dropped)", log=True)
    if not gathers:
        return (*others, shard)
    group = layer.tp_group
    whole = with_backward(
        shard,
        lambda own: distributed.gather_along_first_dim(own.contiguous(), group)[0],
        lambda grad: distributed.reduce_scatter_along_first_dim(grad.contiguous(), group)[0],
    )
    return (*others, whole)


PATCH = Patch(
    name="gathered_norm_grad",
    fault="No gradient flows from an adapter on a fused norm and linear to the layers below it",
    trigger="Megatron-Bridge's LoRA or DoRA, as in verl and NeMo, with TP > 1 and sequence "
    "parallelism",
    symptom=Symptom(("direction",), needs=("SP",), tensors=("*.adapter.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=("https://github.com/NVIDIA/TransformerEngine/pull/1711",),
    package="transformer-engine",
    affected=Releases("2.4.0", "2.21.0"),
    examine=_examine,
    idempotent=True,  # the layer is never asked for the gathered output, so no fix of it runs
    hooks=(
        Hook(_LINEAR, "LayerNormLinear.forward", _linear, takes=("inp",)),
        Hook(_MLP, "LayerNormMLP.forward", _mlp, optional=True, takes=("inp",)),
    ),
    found_by_feature=True,  # MindSpeed makes up a package of this name
)
