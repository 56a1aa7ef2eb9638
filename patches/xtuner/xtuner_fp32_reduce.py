"""Average the gradients of the fp32 parameters that a dense model keeps out of FSDP.

A mean, because XTuner scales its losses for one. Taking it of equal values changes nothing, so
it is harmless where something else has reduced them.

It does not cover a multimodal model's vision tower.
"""

import math
from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

_MODULE, _METHOD = "xtuner.v1.model.base", "BaseModel.scale_and_reduce_grad"


def _scale_and_reduce_grad(context: Context, wrapped: Any, model: Any) -> Any:
    from torch.distributed.tensor import DTensor

    from mcore_gradfix.frameworks.fsdp2.parameters import all_reduce_gradients, ignored_parameters

    result = wrapped(model)
    by_replicas: dict[tuple[Any, ...], list[Any]] = {}
    for parameter in ignored_parameters(model).values():
        if parameter.requires_grad and isinstance(parameter, DTensor):
            by_replicas.setdefault(_replica_groups(parameter), []).append(parameter)
    for groups, parameters in by_replicas.items():
        if groups:
            all_reduce_gradients(parameters, groups, math.prod(group.size() for group in groups))
            context.changed_in(model, "kept in fp32 averaged over ranks (was partial)", parameters)
    context.announce()
    return result


def _replica_groups(parameter: Any) -> tuple[Any, ...]:
    mesh = parameter.device_mesh
    dims = (dim for dim, placement in enumerate(parameter.placements) if placement.is_replicate())
    return tuple(mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1)


PATCH = Patch(
    name="xtuner_fp32_reduce",
    fault="Parameters matched by fp32_keys_pattern are never reduced, and their replicas drift",
    trigger="XTuner v1 dense models with fp32_keys_pattern",
    symptom=Symptom(("replicas",)),
    harm=Harm.DRIFT,
    upstream=("https://github.com/InternLM/xtuner/pull/1968",),
    package="xtuner",
    affected=Releases("0.2.0", "1.0.1"),
    found_by_feature=True,
    idempotent=True,
    hooks=(Hook(_MODULE, _METHOD, _scale_and_reduce_grad, takes=("self",)),),
)
