"""Under ZeRO, clip the gradient before Muon orthogonalises it, and do that once for each step.

ZeRO takes the norm of Muon's update, which is large whatever the gradient, and clips that. So every
step shrinks, as does the gradient that Adam gets for the other weights. ZeRO-1 and ZeRO-2 also
orthogonalise in each backward pass that is at the accumulation boundary.

The logged norm becomes the gradient's. A run that was tuned with the fault had a far lower learning
rate in effect, so tune it again. With gradients on NVMe, or ZeRO-3 before 0.19.8, the job stops
unless `gradient_clipping` is 0.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from mcore_gradfix.frameworks.deepspeed import is_muon
from mcore_gradfix.patching import (
    Context,
    Harm,
    Hook,
    Patch,
    Releases,
    arguments,
    overridden,
)

from ._engine import NEWEST, UPSTREAM, ZERO, ZERO3, ZERO3_MODULE, ZERO_MODULE
from ._muon import FIRST, UPGRADE, matrices

_WAITING = "_gradfix_waits_for_muon"
_ZERO3_RUNS_MUON = "_apply_muon_to_accumulated_grads"
_EPSILON = 1e-6  # of DeepSpeed's clipping, and of torch's


class _Waiting(NamedTuple):
    grads: list[Any]
    """Whole matrices, of which a group's partition is views."""
    orthogonalise: Callable[[], Any]


def _cut(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Until the step, the partition holds the gradient."""
    if not is_muon(optimizer.optimizer):
        return wrapped(optimizer, *args, **kwargs)
    given = arguments(wrapped, optimizer, *args, **kwargs)
    cut = functools.partial(wrapped, optimizer, *args, **kwargs)
    with contextlib.ExitStack() as untagged:
        for weight in given["tensor_list"]:
            if getattr(weight, "use_muon", False):
                untagged.enter_context(overridden(weight, "use_muon", False))
                group = given["param_group_idx"]
                waiting = _Waiting(optimizer.all_grad_tensors[group], cut)
                vars(optimizer).setdefault(_WAITING, {})[group] = waiting
        return cut()


def _step(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_muon(optimizer.optimizer):
        return wrapped(optimizer, *args, **kwargs)
    waiting: dict[int, _Waiting] = vars(optimizer).pop(_WAITING, {})
    if optimizer.cpu_offload:
        getattr(optimizer, "_wait_for_offload_copies", tuple)()
        grads = [each.grad for each in optimizer.single_partition_of_fp32_groups]
    else:
        held = optimizer.averaged_gradients | {n: each.grads for n, each in waiting.items()}
        grads = [each for group in held.values() for each in group or ()]
    with _clipped_first(context, optimizer) as clip:
        if getattr(optimizer, "compute_grad_norm", True):
            clip(grads, optimizer.scaled_global_norm)
        for group, each in waiting.items():
            optimizer.all_grad_tensors[group] = each.grads
            optimizer.averaged_gradients[group] = each.orthogonalise()
            optimizer.all_grad_tensors[group] = None
        # Upstream frees each group's gradients as it goes, and so must we.
        grads = held = waiting = each = None  # type: ignore[assignment]
        return wrapped(optimizer, *args, **kwargs)


def _step_of_zero3(context: Context, wrapped: Any, optimizer: Any, *a: Any, **kw: Any) -> Any:
    if not is_muon(optimizer.optimizer) or _why_not(optimizer):
        return wrapped(optimizer, *a, **kw)
    orthogonalise = getattr(optimizer, _ZERO3_RUNS_MUON)

    def norm() -> Any:
        from deepspeed.runtime.zero.stage3 import combine_grad_norm_groups

        return combine_grad_norm_groups(optimizer._get_norm_groups())

    def clip_and_orthogonalise() -> None:
        if optimizer.offload_optimizer:
            clip((each.grad for each in optimizer.fp32_partitioned_groups_flat), norm)
        else:
            clip((each for group in optimizer.averaged_gradients.values() for each in group), norm)
        orthogonalise()

    with (
        _clipped_first(context, optimizer) as clip,
        overridden(optimizer, _ZERO3_RUNS_MUON, clip_and_orthogonalise),
    ):
        return wrapped(optimizer, *a, **kw)


@contextlib.contextmanager
def _clipped_first(
    context: Context, optimizer: Any
) -> Iterator[Callable[[Iterable[Any], Callable[[], Any]], None]]:
    """Upstream sees no threshold meanwhile, so no release can clip a second time."""
    threshold, scale, norms = optimizer.clip_grad, optimizer.loss_scale, []

    def clip(grads: Iterable[Any], scaled_norm: Callable[[], Any]) -> None:
        with overridden(optimizer, "_muon_update_lacks_loss_scale", lambda _: False):
            norms.append(norm := scaled_norm() / scale)
        if threshold > 0:
            # An overflow stays as it is, for upstream to find.
            excess = ((norm + _EPSILON) / threshold).nan_to_num(1, 1).clamp(min=1)
            factor = functools.cache((1 / excess).to)
            for grad in grads:
                grad.data.mul_(factor(grad.device))

    with overridden(optimizer, "clip_grad", 0.0):
        yield clip
    if norms and not optimizer.overflow:
        optimizer._global_grad_norm = norms[0]
    context.note("Muon orthogonalises the clipped gradient, once for each step", log=True)


def _why_not(zero3: Any) -> str | None:
    if not hasattr(zero3, _ZERO3_RUNS_MUON):
        return f"{UPGRADE}, or set"
    return "Keep the optimizer off NVMe, or set" if zero3.swap_optimizer else None


def _fix_model(context: Context, engine: Any) -> None:
    if not matrices(engine) or type(optimizer := engine.optimizer).__name__ != ZERO3:
        return
    if optimizer.clip_grad > 0 and (way_out := _why_not(optimizer)):
        context.stop(f"ZeRO-3 clips Muon's update, not the gradient. {way_out} gradient_clipping 0")


PATCH = Patch(
    name="muon_clip_order",
    fault="Muon's update is clipped in place of the gradient, so every step is far too small",
    trigger="Muon under ZeRO with `gradient_clipping`, which is on by default from 0.19.3; or with "
    "several backward calls before one step",
    harm=Harm.WRONG_UPDATE,
    upstream=(f"{UPSTREAM}/issues/8439", f"{UPSTREAM}/issues/7776"),
    package="deepspeed",
    affected=Releases(FIRST, NEWEST),
    idempotent=True,
    hooks=(
        Hook(ZERO_MODULE, f"{ZERO}.get_flat_partition", _cut, takes=("tensor_list",)),
        Hook(ZERO_MODULE, f"{ZERO}.step", _step, takes=("closure",)),
        Hook(ZERO3_MODULE, f"{ZERO3}.step", _step_of_zero3, takes=("closure",)),
    ),
    fix_model=_fix_model,
)
