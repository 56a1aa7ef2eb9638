"""Return the sum from an all-reduce over TP, also for a tensor that is not contiguous.

Upstream reduces a contiguous copy, and returns the original.
"""

from typing import Any

from mcore_gradfix.patching import Context, Examination, Harm, Hook, Patch, Releases, faulty, fixed
from mcore_gradfix.patching.trial import Blank, Trial, trial_of

_MODULE = "megatron.core.tensor_parallel.mappings"


@trial_of(_MODULE, "_reduce")
def _examine(reduce: Any) -> Examination:
    import torch

    with Trial("_reduce", {"all_reduce": lambda tensor, **_: tensor.mul_(2)}) as trial:
        total = trial.copy(reduce)(torch.ones(2, 2).T, Blank(size=lambda: 2))
        if total.eq(2).all():
            return fixed("this release returns the tensor that it has reduced")
    return faulty("a transposed tensor comes back without its sum")


def _reduce(
    context: Context, wrapped: Any, input_: Any, group: Any, *args: Any, **kwargs: Any
) -> Any:
    if not input_.is_contiguous() and group is not None and group.size() > 1:
        context.note("reduced a tensor that is not contiguous", log=True)
        input_ = input_.contiguous()
    return wrapped(input_, group, *args, **kwargs)


PATCH = Patch(
    name="strided_reduce",
    fault="A tensor or gradient that is not contiguous is never reduced over TP",
    trigger="A layer that transposes next to Megatron's copy or reduction over TP",
    harm=Harm.DRIFT,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/5337",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    examine=_examine,
    idempotent=True,
    hooks=(Hook(_MODULE, "_reduce", _reduce, takes=("input_", "group")),),
)
