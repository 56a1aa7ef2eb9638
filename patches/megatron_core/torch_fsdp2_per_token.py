"""Divide by the global token count in Megatron's wrapper of torch's FSDP2.

Per-token loss sums gradients and leaves that division to `scale_gradients`, which this wrapper
inherits as a no-op. FSDP2 has averaged over the ranks by then, so that is undone too.
"""

import functools
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Hook,
    Patch,
    Releases,
    Trial,
    Unsupported,
    defined,
    target,
)
from mcore_gradfix.patching.trial import Blank

_MODULE = "megatron.core.distributed.torch_fully_sharded_data_parallel"
_CLASS = "TorchFullyShardedDataParallel"
_SCALE, _RANKS = 0.25, 3  # in the trial


def _not_needed() -> str | None:
    factor = _upstream_factor(defined(_MODULE, f"{_CLASS}.scale_gradients"))
    if factor not in (1, _SCALE * _RANKS):
        raise Unsupported(f"{_CLASS}.scale_gradients scales in a way that we do not know")
    return None if factor == 1 else "this release scales the gradients itself"


@functools.cache
def _upstream_factor(method: Any) -> float:
    import torch

    with Trial(f"{_CLASS}.scale_gradients", {"get_world_size": lambda *_, **__: _RANKS}) as trial:
        module = torch.nn.ParameterList([torch.ones(1)])
        module[0].grad = grad = torch.ones(1)
        fsdp = trial.instance(
            target(_MODULE, _CLASS),
            module=module,
            parameters=module.parameters,
            config=Blank(calculate_per_token_loss=True),
            process_group=Blank(size=lambda: _RANKS),
        )
        trial.copy(method)(fsdp, _SCALE)
        return float(grad)


def _scale_gradients(context: Context, wrapped: Any, fsdp: Any, scaling_factor: Any) -> None:
    wrapped(fsdp, scaling_factor)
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
    hooks=(
        Hook(_MODULE, f"{_CLASS}.scale_gradients", _scale_gradients, takes=("scaling_factor",)),
    ),
)
