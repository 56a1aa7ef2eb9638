"""Under TP, clip by the norm of the whole model's gradient, and not by that of a rank's shards.

Releases 5.1 to 5.15 keep a shard in a plain tensor, which accelerate takes for a whole parameter.
Each rank then has a norm of its own, so clipping also drives the replicated weights apart.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.transformers.tensor_parallel import plain_shards, tp_group
from mcore_gradfix.frameworks.transformers.trainer import MODULE, pretrained_model
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

_shards: weakref.WeakKeyDictionary[Any, tuple[set[Any], Any]] = weakref.WeakKeyDictionary()
"""By accelerator, with their group."""


def _fix_model(_: Context, trainer: Any) -> None:
    model = pretrained_model(trainer)
    group = None if trainer.is_deepspeed_enabled else tp_group(model)
    if group is not None and (shards := plain_shards(model)):
        _shards[trainer.accelerator] = shards, group


def _on_clip(
    context: Context,
    wrapped: Any,
    accelerator: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2,
) -> Any:
    if accelerator not in _shards or norm_type != 2:
        return wrapped(accelerator, parameters, max_norm, norm_type)
    import torch.distributed as dist
    from torch.nn.utils import clip_grads_with_norm_

    (shards, group), parameters = _shards[accelerator], [*parameters]
    accelerator.unscale_gradients()
    plain = [p for p in parameters if p.grad is not None and not hasattr(p.grad, "placements")]
    distributed = [p for p in parameters if hasattr(p.grad, "placements")]
    squares = _squares([p for p in plain if p in shards], accelerator.device)
    dist.all_reduce(squares, group=group)
    for whole in ([p for p in plain if p not in shards], distributed):
        squares += _squares(whole, accelerator.device)
    context.changed_in(accelerator, "counted in the gradient norm on every TP rank", shards)
    for some in (plain, distributed) if max_norm != float("inf") else ():
        clip_grads_with_norm_(some, max_norm, squares.sqrt())
    return squares.sqrt()


def _squares(parameters: list[Any], device: Any) -> Any:
    from torch.nn.utils import get_total_norm

    norm: Any = get_total_norm([each.grad for each in parameters])
    return (norm.full_tensor() if hasattr(norm, "placements") else norm).float().to(device).square()


PATCH = Patch(
    name="tp_clip_norm",
    fault="Each TP rank clips by the norm of its own shards",
    trigger="Trainer with TP > 1 and clipping, which is its default",
    symptom=Symptom(("norm",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="transformers",
    affected=Releases("5.1.0", "5.15.1"),
    modules=(MODULE,),
    idempotent=True,
    hooks=(
        Hook(
            "accelerate.accelerator",
            "Accelerator.clip_grad_norm_",
            _on_clip,
            takes=("parameters", "max_norm", "norm_type"),
        ),
    ),
    fix_model=_fix_model,
)
