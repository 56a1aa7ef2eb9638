"""Divide by the global token count in Megatron's wrapper of torch's FSDP2.

Per-token loss sums gradients and leaves that division to `scale_gradients`, which this wrapper
inherits as a no-op. FSDP2 has averaged over the ranks by then, so that is undone too.
"""

from typing import Any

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
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_MODULE = "megatron.core.distributed.torch_fully_sharded_data_parallel"
_CLASS = "TorchFullyShardedDataParallel"
_METHOD = f"{_CLASS}.scale_gradients"
_SCALE, _RANKS = 0.25, 3  # in the trial


@trial_of(_MODULE, _METHOD)
def _examine(method: Any) -> Examination:
    import torch

    with Trial(_METHOD, {"get_world_size": lambda *_, **__: _RANKS}) as trial:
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
        factor = float(grad)
    if factor == 1:
        return faulty(f"{_METHOD} leaves a gradient as it is")
    if factor == _SCALE * _RANKS:
        return fixed("this release scales the gradients itself")
    return unknown(f"{_METHOD} scales in a way that we do not know")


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
    symptom=Symptom(("factor",), needs=("FSDP", "per-token loss")),
    harm=Harm.FACTOR_ON_ALL,
    upstream=(),
    package="megatron-core",
    affected=Releases("0.19.2", "0.21.0"),
    examine=_examine,
    hooks=(Hook(_MODULE, _METHOD, _scale_gradients, takes=("scaling_factor",)),),
)
