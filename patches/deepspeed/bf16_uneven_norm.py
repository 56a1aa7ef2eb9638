"""Have the bf16 optimizer count and clip a gradient that only other ranks computed.

It goes by whether this rank's backward pass reached a parameter, though after the reduction every
rank has the gradient. Each partition is then clipped by another norm.
"""

from typing import Any

from mcore_gradfix.patching import Context, Harm, Hook, Patch, Releases, Symptom

from ._engine import BF16, BF16_MODULE, NEWEST, OLDEST


class _WithAGap(Releases):
    """Some releases never build the bf16 optimizer."""

    def __contains__(self, version: str) -> bool:
        return super().__contains__(version) and version not in Releases("0.17.6", "0.18.4")


def _step(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer.clip_grad > 0 and optimizer.dp_process_group.size() > 1:
        groups = zip(optimizer.bf16_groups, optimizer.fp32_groups_has_gradients, strict=True)
        for parameters, flags in groups:
            if not all(flags):
                unused = (each for each, has in zip(parameters, flags, strict=True) if not has)
                context.changed_in(optimizer, "clipped though this rank did not use them", unused)
                flags[:] = [True] * len(flags)  # where no rank has a gradient, it is zero
    return wrapped(optimizer, *args, **kwargs)


PATCH = Patch(
    name="bf16_uneven_norm",
    fault="Each rank leaves out of its clipping norm the parameters that it did not use",
    trigger="bf16 with an fp32 sum at ZeRO-0 or ZeRO-1, clipping, and parameters that only some "
    "ranks use in a step. Not 0.17.6 to 0.18.4",
    symptom=Symptom(("norm",), needs=("ZeRO-0|ZeRO-1",)),
    harm=Harm.WRONG_NORM,
    upstream=(),
    package="deepspeed",
    affected=_WithAGap(OLDEST, NEWEST),
    idempotent=True,
    hooks=(Hook(BF16_MODULE, f"{BF16}.step", _step, takes=("closure",)),),
)
