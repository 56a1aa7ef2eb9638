"""Sum over TP each micro-batch's gradient of a q or k norm, instead of all that has accumulated.

Such a norm sees only its rank's heads, so the plan has its gradient summed. Upstream's hook sums
`grad` after every micro-batch, and so multiplies the earlier ones by TP again each time. With 32
accumulation steps the norm of all gradients is in the millions, and clipping starves the others.
"""

import functools
import inspect
import weakref
from typing import Any

from mcore_gradfix.frameworks.pytorch import local
from mcore_gradfix.frameworks.transformers.tensor_parallel import DTENSOR_STYLES, STYLES, tp_group
from mcore_gradfix.frameworks.transformers.trainer import MODULE, pretrained_model
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    Symptom,
    Trial,
    defined,
    faulty,
    fixed,
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Inert

_STYLE = "ReplicatedWithGradAllReduce"
_INSTALLERS = (
    (DTENSOR_STYLES, f"{_STYLE}.install_forward"),
    (STYLES, f"{_STYLE}.prepare_module_tp"),
)


def _examine() -> Examination:
    if found := next((each for each in _INSTALLERS if target(*each)), None):
        return _tried(defined(*found))
    return fixed("no TP plan of this release sums a replicated weight's gradient")


@functools.cache
def _tried(install: Any) -> Examination:
    import torch

    def all_reduce(tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor.mul_(2)  # over two alike ranks

    collectives = {"all_reduce": all_reduce}
    with Trial(_STYLE, collectives, all_reduce_forward=all_reduce) as trial:
        norm = torch.nn.RMSNorm(1, eps=0.0)
        trial.copy(install)(None, norm, Inert())
        for _ in range(2):
            norm(torch.ones(1, requires_grad=True)).sum().backward()
        gradient = float(norm.weight.grad)  # type: ignore[arg-type]
    if gradient == 4:
        return fixed("each micro-batch's gradient is summed once")
    if gradient == 6 and _remove_upstreams_sum(norm):
        return faulty("the first of two micro-batches is summed twice")
    return unknown(f"two micro-batches on two ranks give {gradient:g} times the gradient of one")


def _is_upstreams(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    installers = (defined(*each).__code__ for each in _INSTALLERS if target(*each))
    return code is not None and any(code in each.co_consts for each in installers)


def _remove_upstreams_sum(module: Any) -> bool:
    """Releases install it in three ways."""
    own = (each._post_accumulate_grad_hooks or {} for each in module.parameters(recurse=False))
    tables = [module._backward_hooks, module._forward_pre_hooks, *own]
    found = [(hooks, key) for hooks in tables for key in hooks if _is_upstreams(hooks[key])]
    for hooks, key in found:
        del hooks[key]
    if _is_upstreams(forward := vars(module).get("forward")):
        module.forward = inspect.getclosurevars(forward).nonlocals["original_forward"]
        return True
    return bool(found)


def _sum_each_gradient(module: Any, group: Any) -> None:
    """FSDP gives a module other parameters for its passes, so they are hooked in those."""
    import torch.distributed as dist

    hooked: dict[str, weakref.ref[Any]] = {}

    def summed(gradient: Any) -> Any:
        dist.all_reduce(local(total := gradient.clone()), group=group)
        return total

    def hook_parameters(owner: Any, _: Any) -> None:
        for name, each in owner.named_parameters(recurse=False):
            if each.requires_grad and (name not in hooked or hooked[name]() is not each):
                hooked[name] = weakref.ref(each)
                each.register_hook(summed)

    hook_parameters(module, ())  # now too, to come before the guard's hooks
    module.register_forward_pre_hook(hook_parameters)


def _fix_model(context: Context, trainer: Any) -> None:
    model = pretrained_model(trainer)
    if (group := tp_group(model)) is None or trainer.args.gradient_accumulation_steps == 1:
        return
    for module in model.modules():
        if (own := [*module.parameters(recurse=False)]) and _remove_upstreams_sum(module):
            _sum_each_gradient(module, group)
            context.changed_in(module, "summed over TP once for each micro-batch", own)


PATCH = Patch(
    name="tp_accumulated_sum",
    fault="The gradients of q and k norms grow by a factor of TP with each micro-batch",
    trigger="Trainer with TP > 1 and gradient accumulation, fully fine-tuning a model with q and "
    "k norms, such as Qwen3",
    symptom=Symptom(("factor", "direction"), tensors=("*.q_norm.*", "*.k_norm.*")),
    harm=Harm.WRONG_GRADIENTS,
    upstream=(),
    package="transformers",
    affected=Releases("5.3.0", "5.27.1"),
    modules=(MODULE,),
    examine=_examine,
    fix_model=_fix_model,
)
