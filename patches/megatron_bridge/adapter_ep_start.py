"""Start the copies of an adapter that all experts share from the same weights, on every EP rank.

Each rank draws its copy from a generator of its own. An adapter that is loaded is not affected.
"""

import contextlib
import time
import weakref
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Patch,
    Releases,
    first_changed,
    fixed,
    unknown,
)
from mcore_gradfix.patching.store import Store, StoreError

from ._adapters import PACKAGE, PULLS, UTILS, is_first_time, on_wrapping, shared_by_experts

_PATIENCE_SECONDS = 30.0
_met: weakref.WeakSet[Any] = weakref.WeakSet()
_BROADCASTING = {
    "ParallelLinearAdapter.__init__": "e73ae2d30a 4f5a1852eb",
    "ParallelLinearAdapter._synchronize_shared_expert_parameters": "1082ed32fc c881745fec",
}


def _examine() -> Examination:
    if first_changed(UTILS, _BROADCASTING) is None:
        return fixed("this release broadcasts them itself")
    return unknown("the copies are not known to start equal")


def _unequal(root: Any) -> list[tuple[Any, Any]]:
    """Megatron-Bridge broadcasts those of `experts_shared_outer_loras` itself."""
    return [
        (factor, group)
        for adapter, factor, group in shared_by_experts(root)
        if group.size() > 1
        and hasattr(adapter, "input_is_parallel")
        and is_first_time(factor, "started")
    ]


def _broadcast(context: Context, wrapper: Any) -> None:
    import torch

    for factor, group in _unequal(wrapper):
        if factor.weight.is_meta:
            _compare_before_use(context, factor, group)
            continue
        _say_if_alone(context, group)
        staged = factor.weight.data
        if staged.is_cpu and torch.distributed.get_backend(group) != "gloo":
            staged = staged.cuda()
        torch.distributed.broadcast(staged, torch.distributed.get_global_rank(group, 0), group)
        factor.weight.data.copy_(staged)
        context.changed("that experts share started equal over EP", 1)


def _say_if_alone(context: Context, group: Any) -> None:
    """This collective comes before the ranks compare their patches, and would hang in silence."""
    import torch.distributed as dist

    if group in _met:
        return
    _met.add(group)
    neighbour = dist.get_global_rank(group, (group.rank() + 1) % group.size())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(StoreError):
        Store().write(f"{context.name}/{dist.get_rank()}", True)
        while not Store().read(f"{context.name}/{neighbour}"):
            if time.monotonic() > deadline:
                context.warn(
                    f"rank {neighbour} has not applied this patch, or is more than "
                    f"{_PATIENCE_SECONDS:g} s behind; ranks that differ train wrongly or hang",
                    may_raise=False,
                )
                return
            time.sleep(0.05)


def _fix_model(context: Context, model: Any) -> None:
    """By now the copies may have been loaded, so none is overwritten."""
    for factor, group in _unequal(model):
        _compare_before_use(context, factor, group)


def _compare_before_use(context: Context, factor: Any, group: Any) -> None:
    """Every EP rank runs a layer's experts, with or without tokens."""
    import torch

    def compare(*_: Any) -> None:
        handle.remove()
        total = factor.weight.detach().float().abs().sum()
        extremes = torch.stack([total, -total])
        torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group=group)
        if extremes.sum() > 0 and context.is_on:
            context.stop(
                "the copies of an adapter that all experts share differ between EP ranks. Load a "
                "saved adapter, or call apply() before the adapters are built on a real device"
            )

    handle = factor.register_forward_pre_hook(compare)


PATCH = Patch(
    name="adapter_ep_start",
    fault="The copies of an adapter that all experts share start from different weights",
    trigger="Megatron-Bridge's default LoRA on experts with EP > 1, without a saved adapter",
    harm=Harm.DRIFT,
    upstream=(f"{PULLS}/5396",),
    package=PACKAGE,
    affected=Releases("0.3.1", "0.5.1"),
    idempotent=True,
    examine=_examine,
    acts_on_sound_jobs=True,
    hooks=(on_wrapping(_broadcast),),
    fix_model=_fix_model,
)
