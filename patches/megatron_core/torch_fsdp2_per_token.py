"""Divide by the global token count in Megatron's wrapper of torch's FSDP2.

Per-token loss sums gradients and leaves that division to `scale_gradients`, which this wrapper
inherits as a no-op. FSDP2 has averaged over the ranks by then, so that is undone too.
"""

import inspect
import sys
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases

_MODULE = "megatron.core.distributed.torch_fully_sharded_data_parallel"
_CLASS = "TorchFullyShardedDataParallel"


def _not_needed() -> str | None:
    method = getattr(getattr(sys.modules[_MODULE], _CLASS, None), "scale_gradients", None)
    if method and inspect.unwrap(method).__qualname__ != "_BaseDataParallel.scale_gradients":
        return "this release scales the gradients itself"
    return None


def _scale_gradients(context: Context, wrapped: Any, fsdp: Any, scaling_factor: Any) -> None:
    wrapped(fsdp, scaling_factor)
    if _not_needed():
        return
    if fsdp.config.calculate_per_token_loss:
        scaling_factor = scaling_factor * fsdp.process_group.size()
    for parameter in fsdp.module.parameters():
        if (grad := parameter.grad) is not None:
            getattr(grad, "_local_tensor", grad).mul_(scaling_factor)
    what = "divided by the global token count (was a sum over each rank's tokens)"
    context.changed_in(fsdp, what, fsdp.module.parameters())
    context.announce()


PATCH = Patch(
    name="torch_fsdp2_per_token",
    fault="Gradients are never divided by the token count",
    trigger="Megatron's torch FSDP2 wrapper with per-token loss",
    upstream=(),
    package="megatron-core",
    affected=Releases("0.19.2", "0.21.0"),
    not_needed=_not_needed,
    hooks=(Hook(_MODULE, f"{_CLASS}.scale_gradients", _scale_gradients),),
)
