"""Under AutoTP, sum over TP the gradients of weights that all attention heads share.

Qwen3's q and k norms run between a column-parallel and a row-parallel layer, so each rank sees only
its own heads. From 0.19.6, upstream sums those that the model's `tp_plan` names, and marks them.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

from mcore_gradfix.frameworks.deepspeed import is_shard
from mcore_gradfix.patching import Context, Harm, Patch, Releases, Symptom, Unsupported, target
from mcore_gradfix.patching.introspection import installed_version
from mcore_gradfix.patching.releases import is_older
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

from ._engine import ENGINE, ENGINE_MODULE, UPSTREAM, engine_in

_SIZE = f"{ENGINE}.autotp_size"
_AFFECTED = Releases("0.16.4", "0.19.5")
_IS_SUMMED = "_ds_grad_allreduce_registered"  # upstream's own mark
_ON_HEADS = re.compile(r"([qkv])(?:uery|ey|alue)?_?(?:layer_?)?norm")


@trial_of(ENGINE_MODULE, _SIZE)
def _require_a_known_size(size: Any) -> None:
    with Trial(_SIZE) as trial:
        config = Blank(tensor_parallel_config=Blank(autotp_size=2))
        if trial.copy(size)(engine_in(trial, _config=config)) != 2:
            raise Unsupported(f"{_SIZE} does not give the size in the config")


def _not_needed() -> str | None:
    version = installed_version("deepspeed") or ""
    if target(ENGINE_MODULE, _SIZE) is None and is_older(version, _AFFECTED.first):
        return "this release cannot train with AutoTP"
    _require_a_known_size()
    return None


def _fix_model(context: Context, engine: Any) -> None:
    if engine.autotp_size() <= 1:
        return
    summed = functools.partial(_summed, engine.mpu.get_tensor_model_parallel_group())
    count = 0
    for parameter in _shared_by_heads(engine.module):
        if parameter.requires_grad and not getattr(parameter, _IS_SUMMED, False):
            parameter.register_hook(summed)
            setattr(parameter, _IS_SUMMED, True)
            count += 1
    context.changed("that the attention heads share summed over TP", count)


def _shared_by_heads(model: Any) -> Iterator[Any]:
    """A norm over all the heads at once, or one before the projection, has a whole gradient."""
    for attention in model.modules():
        children = dict(attention.named_children())
        for name, norm in children.items():
            if not (found := _ON_HEADS.fullmatch(name)):
                continue
            projections = (f"{found[1]}_proj", "qkv_proj", "query_key_value")
            if any(_gives_own_heads(children[each]) for each in projections if each in children):
                # A list has a norm for each head, of which every rank would use the first few.
                weights = (each for each in norm.parameters(recurse=False) if not is_shard(each))
                yield from weights


def _gives_own_heads(projection: Any) -> bool:
    is_gathered = any(getattr(each, "gather_output", False) for each in projection.modules())
    return not is_gathered and any(map(is_shard, projection.parameters()))


def _summed(group: Any, grad: Any) -> Any:
    import torch

    total = grad.clone(memory_format=torch.contiguous_format)  # autograd may share `grad`
    torch.distributed.all_reduce(total, group=group)
    return total


PATCH = Patch(
    name="autotp_head_norms",
    fault="The q and k norms are never summed over TP, so their replicas drift",
    trigger="AutoTP with Qwen3, or another model whose heads share a norm",
    symptom=Symptom(("direction", "replicas"), tensors=("*norm.weight",)),
    harm=Harm.DRIFT,
    upstream=(f"{UPSTREAM}/pull/8204",),
    package="deepspeed",
    affected=_AFFECTED,
    modules=(ENGINE_MODULE,),
    not_needed=_not_needed,
    fix_model=_fix_model,
)
