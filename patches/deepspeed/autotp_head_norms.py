"""Under AutoTP, sum over TP the gradients of weights that all attention heads share.

Qwen3's q and k norms run between a column-parallel and a row-parallel layer, so each rank sees only
its own heads. From 0.19.6, upstream sums those that the model's `tp_plan` names, and marks them.
The patch leaves those alone, and any whose gradient already has the same bits on every rank.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

from mcore_gradfix.frameworks.deepspeed import is_shard
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    Unsupported,
    faulty,
    fixed,
    is_as_measured,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, trial_of

from ._engine import (
    ENGINE,
    ENGINE_MODULE,
    UPDATE,
    UPSTREAM,
    ZERO,
    ZERO3,
    ZERO3_MODULE,
    ZERO_MODULE,
    Off,
)
from ._trials import gradient_after_backward, on_alike_ranks, reducing_engine, weight_of

_REDUCE = f"{ENGINE}.allreduce_gradients"
_TO_BUCKET = "reduce_independent_p_g_buckets_and_remove_grads"
_AFTER_AUTOGRAD = {
    (ENGINE_MODULE, _REDUCE): (
        "7478cf1172-a6622c 61a3dba20f-a6622c 6ebb66f748-a6622c 42019c5c22-a6622c "
        "cf6df238e7-a6622c b2c5dd50b4-a6622c 3b8fcac9e5-a6622c 364bbc6c6e-a6622c"
    ),
    (ENGINE_MODULE, UPDATE): (
        "caf6e0a92e eba5054cc3 0b33e52a23 606f5d7cf0 56986e5cef fab7c18ca9 82cf90963b"
    ),
    (ZERO_MODULE, f"{ZERO}.{_TO_BUCKET}"): (
        "1e4c48e0e4-3b2665 802a8817b0-3b2665 bf3a3ee090-3b2665 cd6410060b-3b2665 "
        "b599147d5a-d0a26f 81656552cf-d0a26f 46d5da7500-d0a26f "
        "df199a1a31-d0a26f 6c9c0b4285-d0a26f feffc2f50c-d0a26f caa6fdb7b8-d0a26f 03f3a8a2fc-d0a26f"
    ),
    (ZERO3_MODULE, f"{ZERO3}.{_TO_BUCKET}"): (
        "a4e42861de a88d39dfb0 7174128ceb d99234cd7b 41364e9026 1a6961f74e"
    ),
}
"""From 0.16.4 to 0.20.4. A sum in these may go by a mark that the weight in our trial lacks."""
_IS_SUMMED = "_ds_grad_allreduce_registered"  # upstream's own mark
_ON_HEADS = re.compile(r"([qkv])(?:uery|ey|alue)?_?(?:layer_?)?norm")


@trial_of(ENGINE_MODULE, _REDUCE)
def _examine(_: Any) -> Examination:
    if not (target(ENGINE_MODULE, f"{ENGINE}.autotp_size") or target("deepspeed", "tp_model_init")):
        return fixed("this release cannot train with AutoTP")
    with on_alike_ranks(_REDUCE) as trial:
        weight, config = weight_of(), Off()
        vars(config).update(tensor_parallel_config=Blank(autotp_size=2))
        mpu = Blank(get_tensor_model_parallel_group=lambda: 2)
        engine = reducing_engine(trial, {"attn.q_norm.weight": weight}, _config=config, mpu=mpu)
        found = engine.autotp_size(), gradient_after_backward(engine, weight)
    if found == (2, 2):
        return fixed("this release sums the norms of the heads as it reduces")
    if found == (2, 1):
        return faulty("the engine does not sum a norm of the heads over TP")
    return unknown(f"{_REDUCE} treats TP in a way that we do not know")


def _fix_model(context: Context, engine: Any) -> None:
    if engine.autotp_size() <= 1:
        return
    shared = dict.fromkeys(_shared_by_heads(engine.module))
    if not (left := [p for p in shared if p.requires_grad and not getattr(p, _IS_SUMMED, False)]):
        return
    for (module, function), fingerprints in _AFTER_AUTOGRAD.items():
        if not is_as_measured(module, function, *fingerprints.split()):
            raise Unsupported(f"{function} has changed, and may sum the norms of the heads itself")
    summed = functools.partial(_summed, engine.mpu.get_tensor_model_parallel_group())
    for parameter in left:
        parameter.register_hook(summed)
        setattr(parameter, _IS_SUMMED, True)
    context.changed("that the attention heads share summed over TP", len(left))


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
    """A gradient with the same bits on every rank has been summed by an earlier hook."""
    import torch

    parts = grad.new_empty((group.size(), *grad.shape))
    torch.distributed.all_gather([*parts], grad.contiguous(), group=group)
    return torch.where((parts == grad).all(), grad, parts.sum(0, dtype=grad.dtype))


PATCH = Patch(
    name="autotp_head_norms",
    fault="The q and k norms are never summed over TP, so their replicas drift",
    trigger="AutoTP with Qwen3, or another model whose heads share a norm",
    symptom=Symptom(("direction", "replicas"), tensors=("*norm.weight",)),
    harm=Harm.DRIFT,
    upstream=(f"{UPSTREAM}/pull/8204",),
    package="deepspeed",
    affected=Releases("0.16.4", "0.19.5"),
    modules=(ENGINE_MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)
