"""Average over the ranks the gradient of an adapter that sits out a step's last micro-batch.

A model that is sharded as it loads has nothing to reduce the parameters that are added later, so
`Trainer` hooks them. Its hook runs only in the last micro-batch, and only if that reaches them.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.transformers.trainer import MODULE, ends_the_step, micro_batches
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

from ._trials import STEP

_MARK = "_replicated_grad_hook_registered"


class _Adapters:
    def __init__(self, model: Any) -> None:
        self.all = [each for each in model.parameters() if getattr(each, _MARK, False)]
        self.reached: set[Any] = set()
        for each in self.all:
            each.register_post_accumulate_grad_hook(self.reached.add)


_models: weakref.WeakKeyDictionary[Any, _Adapters] = weakref.WeakKeyDictionary()


def _on_step(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not ends_the_step(trainer) or micro_batches(trainer) == 1:
        return wrapped(trainer, *args, **kwargs)
    if trainer.model not in _models:
        _models[trainer.model] = _Adapters(trainer.model)
    (adapters := _models[trainer.model]).reached.clear()
    loss = wrapped(trainer, *args, **kwargs)
    # The same on all ranks, or upstream's own reductions would not have met.
    idle = [each for each in adapters.all if each not in adapters.reached]
    if idle and (averaged := _average(idle)):
        context.changed_in(trainer, "averaged though the last micro-batch left them out", averaged)
    return loss


def _average(parameters: list[Any]) -> list[Any]:
    """One that no rank has used keeps no gradient, so that the optimizer leaves it alone."""
    import torch
    import torch.distributed as dist

    has_gradient = [each.grad is not None for each in parameters]
    users = torch.tensor(has_gradient, dtype=torch.float32, device=parameters[0].device)
    dist.all_reduce(users)
    used = [each for each, count in zip(parameters, users.tolist(), strict=True) if count]
    for each in used:
        each.grad = torch.zeros_like(each) if each.grad is None else each.grad
        dist.all_reduce(each.grad, dist.ReduceOp.AVG)
    return used


PATCH = Patch(
    name="idle_adapter_average",
    fault="An adapter that the last micro-batch does not reach keeps each rank's own gradient",
    trigger="Trainer with gradient accumulation and LoRA, on a model sharded by DistributedConfig, "
    "if only some micro-batches have images",
    symptom=Symptom(("replicas",), tensors=("*.lora_*",)),
    harm=Harm.DRIFT,
    upstream=(),
    package="transformers",
    affected=Releases("5.19.0", "5.27.1"),
    idempotent=True,
    hooks=(Hook(MODULE, STEP, _on_step, takes=("inputs",)),),
)
