"""Sum over TP the gradient of each replicated weight that sees only its rank's heads or channels.

A plan has to name such a weight, and some leave out their q and k norms. The patch knows no names.
In the first step it looks at what autograd gives each replicated weight of a sharded block. If
that differs between the TP ranks, and nobody has summed it by the end of the step, it sums it.

If the ranks' gradients differ outside those blocks too, no sum can mend them, and the job stops.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.pytorch import local
from mcore_gradfix.frameworks.transformers.tensor_parallel import (
    SUMMED_LATER,
    is_distributed_over_tp,
    planned_parameters,
    tp_group,
)
from mcore_gradfix.frameworks.transformers.trainer import MODULE, ends_the_step, pretrained_model
from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

from ._replicas import Replica, Watch
from ._trials import STEP

_FAR_APART = 0.2


class _Replicated:
    def __init__(self, model: Any) -> None:
        planned = [*planned_parameters(model)]
        cut = [each for each in planned if each.style or is_distributed_over_tp(each.parameter)]
        parents = {(each.styled or each.name.rpartition(".")[0]).rpartition(".")[0] for each in cut}
        # Attention or an MLP is in a numbered layer. The parent of an embedding is not.
        blocks = tuple(f"{each}." for each in parents if any(map(str.isdigit, each.split("."))))
        names = {each.name for each in cut}
        others = [e for e in planned if e.name not in names and e.parameter.requires_grad]
        self.undecided = [each.name for each in others if each.name.startswith(blocks)]
        self.outside = [
            each.name
            for each in others
            if each.parameter.dim() == 1 and not each.name.startswith(blocks)
        ]
        self.partial: list[str] = []
        self.watch: Watch | None = None

    def decide(self, context: Context, watch: Watch, group: Any) -> None:
        found = watch.judge(group)
        for name in self.outside:
            kind, apart = found.get(name, (Replica.WHOLE, 0))
            if kind is not Replica.WHOLE and apart > _FAR_APART:
                context.stop(
                    f"the TP ranks' gradients of {name} are {apart:.0%} apart, though each should "
                    "have the whole. The model's tp_plan lacks a reduction, or the ranks get "
                    "different batches or random numbers. Train without TP",
                    at_once=True,
                )
        self.partial += [n for n in self.undecided if n in found and found[n][0] is Replica.PARTIAL]
        self.undecided = [name for name in self.undecided if name not in found]
        self.outside = [] if found else self.outside


_models: weakref.WeakKeyDictionary[Any, _Replicated | None] = weakref.WeakKeyDictionary()


def _is_pipelined(model: Any) -> bool:
    return getattr(getattr(model.config, "distributed_config", None), "pp_size", 1) not in (1, None)


def _on_step(context: Context, wrapped: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = pretrained_model(trainer)
    if model not in _models:
        is_hit = tp_group(model) is not None and not trainer.is_deepspeed_enabled
        _models[model] = _Replicated(model) if is_hit and not _is_pipelined(model) else None
    if (replicated := _models[model]) is None:
        return wrapped(trainer, *args, **kwargs)
    if replicated.watch is None and (names := replicated.undecided + replicated.outside):
        replicated.watch = Watch(model, names, trainer.args.device)
    loss = wrapped(trainer, *args, **kwargs)
    if ends_the_step(trainer):
        if watch := replicated.watch:
            replicated.watch, known = None, len(replicated.partial)
            replicated.decide(context, watch, tp_group(model))
            for name in replicated.partial[known:]:
                setattr(model.get_parameter(name), SUMMED_LATER, True)
            context.changed("summed over TP (was partial)", len(replicated.partial) - known)
        _sum([model.get_parameter(name).grad for name in replicated.partial], tp_group(model))
    return loss


def _sum(gradients: list[Any], group: Any) -> None:
    import torch
    import torch.distributed as dist

    if parts := [local(each) for each in gradients if each is not None]:
        flat = torch.cat([each.flatten().float() for each in parts])
        dist.all_reduce(flat, group=group)
        for part, total in zip(parts, flat.split([each.numel() for each in parts]), strict=True):
            part.copy_(total.view_as(part))


PATCH = Patch(
    name="tp_head_weights",
    fault="Replicated weights that see only a rank's heads get a part of their gradient",
    trigger="Trainer with TP > 1, fully fine-tuning a model whose tp_plan leaves out its q and k "
    "norms, such as GLM-4-MoE or Qwen3-VL-MoE",
    symptom=Symptom(("factor", "replicas"), tensors=("*.q_norm.*", "*.k_norm.*")),
    harm={
        Harm.DRIFT: "before 5.19",
        Harm.FACTOR_ON_SOME: "from 5.19, which averages them",
    },
    upstream=(),
    package="transformers",
    affected=Releases("4.57.0", "5.27.1"),
    idempotent=True,
    hooks=(Hook(MODULE, STEP, _on_step, takes=("inputs",)),),
)
