"""Sum the gradients between the sharded factors of `MultiLoRA`, which trains several adapters.

It multiplies by the factors' weights itself, and so skips the sums over TP that their layers would
make in the backward pass. On a shared expert under `moe_shared_expert_overlap`, it also has the
fault of `adapter_expert_tp`.
"""

import contextlib
import functools
import sys
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    overridden,
    require_as_measured,
)

from ._adapters import PACKAGE, PEFT, among_zeros, leaves_its_sum_to_the_caller

_MODULE, _FORWARD = f"{PEFT}.multi_lora_layers", "MultiLoRALinear.forward"
_PRODUCT, _GATHER = "_dense_multi_lora_mm", "gather_from_tensor_model_parallel_region"


def _examine() -> Examination:
    require_as_measured(_MODULE, {_FORWARD: "3d6148586b-2e75da", _PRODUCT: "ec2c4de820"})
    return faulty("there are no sums between the factors in the backward pass")


def _forward(context: Context, wrapped: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    first = layer.adapters[0]
    if layer.replicate_adapter or first.tp_group.size() == 1:
        return wrapped(layer, *args, **kwargs)
    module, group = sys.modules[_MODULE], first.tp_group
    product = getattr(module, _PRODUCT)
    # Under SP, whatever gathered the sequence sums the first factor's input gradient.
    are_summed = iter((not (layer.input_is_parallel or first.config.sequence_parallel), True))

    def with_its_sum(inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if next(are_summed):
            inputs = copy_to_tensor_model_parallel_region(inputs, group=group)
        return product(inputs, *args, **kwargs)

    what = "of MultiLoRA given their whole gradient (was one rank's part)"
    context.changed_in(layer, what, layer.adapters.parameters())
    with contextlib.ExitStack() as changes:
        changes.enter_context(overridden(module, _PRODUCT, with_its_sum))
        if layer.input_is_parallel and leaves_its_sum_to_the_caller(layer.to_wrap):
            partial_sum = functools.partial(among_zeros, group)
            changes.enter_context(overridden(module, _GATHER, partial_sum))
        return wrapped(layer, *args, **kwargs)


PATCH = Patch(
    name="multi_lora_tp",
    fault="MultiLoRA's first factors, and all below them, get one rank's part of their gradient",
    trigger="Megatron-Bridge's MultiLoRA with TP > 1",
    symptom=Symptom(("direction",), needs=("TP",), tensors=("*.adapters.*",)),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package=PACKAGE,
    affected=Releases("0.8.0", "0.8.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, _FORWARD, _forward),),
)
