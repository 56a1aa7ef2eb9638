"""Under EP, sum over the ranks the gradient of a router's scores.

Each rank masks the scores of the others' experts, so it gets the gradient of its own alone. The
router and everything before it lack the rest.
"""

import weakref
from typing import Any

from mcore_gradfix.frameworks.transformers.tensor_parallel import (
    DTENSOR_STYLES,
    STYLES,
    planned_parameters,
    tp_group,
)
from mcore_gradfix.frameworks.transformers.trainer import MODULE, pretrained_model
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    faulty,
    fixed,
    is_as_measured,
    target,
    unknown,
)

_AS_HOOK = STYLES, "RouterParallel._prepare_output_fn"
_IN_FORWARD = DTENSOR_STYLES, "EpRouterParallel.transform_output_post_forward"
_EXPERTS = "MoeExpertsParallel.transform_inputs_pre_forward"
_MASKING = ("10f0718b7c-33c1e5", "210863523f-33c1e5", "5bceef2156-42ca12")
_SLICING = ("6bb51156f7-b2442e", "a08f9afe19-b2442e", "7cf758b407-b2442e", "d1b8279f1e-17e1e0")
_SUMMING = "8e301c2b90-42ca12"

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def _examine() -> Examination:
    found = next((each for each in (_IN_FORWARD, _AS_HOOK) if target(*each)), None)
    if found is None:
        return fixed("this release has no style that masks a router's scores")
    if is_as_measured(*found, _SUMMING):
        return fixed("this release sums the scores' gradient itself")
    if is_as_measured(*found, *_MASKING, *_SLICING):
        return faulty("a rank's scores are those of its own experts, and nothing sums them")
    return unknown(f"{found[1]} is not the code in which the fault was measured")


def _with_summed_gradient(context: Context, router: Any, outputs: Any, group: Any) -> Any:
    import torch.distributed as dist

    def summed(gradient: Any) -> Any:
        dist.all_reduce(total := gradient.contiguous().clone(), group=group)
        return total

    logits, scores, *others = outputs
    if scores.requires_grad:
        (scores := scores.view_as(scores)).register_hook(summed)
        context.changed_in(router, "given the gradient of all experts", router.parameters())
    return logits, scores, *others


def _on_output(
    context: Context, wrapped: Any, style: Any, module: Any, output: Any, mesh: Any
) -> Any:
    group = mesh.get_group() if mesh.ndim == 1 else mesh.get_group("tp")
    return wrapped(style, module, _with_summed_gradient(context, module, output, group), mesh)


def _masked_again(_: Any, inputs: Any) -> Any:
    """The experts sum their scores' gradient too. A batched matmul gives the masked ones one."""
    hidden, experts, scores, *others = inputs
    return hidden, experts, scores.masked_fill(scores == 0, 0), *others


def _on_inputs(_: Context, wrapped: Any, style: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    inputs, others = wrapped(style, module, *args, **kwargs)
    return (_masked_again(module, inputs) if module in _hooked else inputs), others


def _fix_model(context: Context, trainer: Any) -> None:
    model = pretrained_model(trainer)
    if (group := tp_group(model)) is None:
        return
    styles = {(e.styled, e.style) for e in planned_parameters(model)}
    for name in sorted(name for name, style in styles if style == "ep_router"):
        router = model.get_submodule(name)
        experts = model.get_submodule(f"{name.rpartition('.')[0]}.experts")
        if experts in _hooked:
            continue
        _hooked.add(experts)
        if target(*_IN_FORWARD):
            continue  # there the styles' methods are hooked
        if is_as_measured(*_AS_HOOK, *_SLICING):
            context.give_up("EP is not mended before transformers 5.6. Upgrade to train with it")
            return
        experts.register_forward_pre_hook(_masked_again)
        router.register_forward_hook(
            lambda module, _, outputs: _with_summed_gradient(context, module, outputs, group),
            prepend=True,
        )


PATCH = Patch(
    name="ep_router_grad",
    fault="A router gets the gradient of its rank's experts alone, and so do the layers before it",
    trigger="Trainer with enable_expert_parallel",
    symptom=Symptom(("replicas", "direction")),
    harm=Harm.DRIFT,
    upstream=("https://github.com/huggingface/transformers/pull/48205",),
    package="transformers",
    affected=Releases("5.6.0", "5.16.1"),
    modules=(MODULE,),
    examine=_examine,
    hooks=tuple(
        Hook(DTENSOR_STYLES, method, wrapper, optional=True, releases=Releases("5.16.0", "5.16.1"))
        for method, wrapper in ((_IN_FORWARD[1], _on_output), (_EXPERTS, _on_inputs))
    ),
    fix_model=_fix_model,
)
