"""Under ZeRO-1 with `overlap_comm`, reduce the gradients that the last micro-batch did not touch.

Only a parameter's hook hands its gradient over, and only at the accumulation boundary. What earlier
micro-batches gave any other parameter stays on its rank. The pipeline engine has no backward pass
at the boundary, so there that is every parameter.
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
    overridden,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from ._engine import NEWEST, OLDEST, ZERO, ZERO_MODULE
from ._trials import zero_pair
from ._zero import bucketed, give_zeros_if_unused

_EPILOGUE = "overlapping_partition_gradients_reduce_epilogue"


@trial_of(ZERO_MODULE, f"{ZERO}.reduce_gradients")
def _examine(_: Any) -> Examination:
    """Tried on a weight for which the two ranks have 1 and 3."""
    with zero_pair(overlap_comm=True) as pair:
        grad = pair.reduce(1)
    if grad == 2:
        return fixed("this release reduces the gradients that no hook handed over")
    if not pair.reduced_over:
        return faulty("a gradient that no hook handed over is not reduced")
    return unknown(f"{ZERO} overlaps its reduction in a way that we do not know")


def _reduce(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not optimizer.overlap_comm or vars(optimizer).get("zenflow"):
        return wrapped(optimizer, *args, **kwargs)
    epilogue = getattr(optimizer, _EPILOGUE)

    def hand_over_the_rest() -> None:
        """Only now, since upstream first gives a pipeline its bucket."""
        left_out = _left_out(optimizer)
        used = [p for p, _ in left_out if optimizer.get_param_gradient_attribute(p) is not None]
        if used:
            context.changed_in(optimizer, "reduced though no hook had", used)
        # With no hook to make the buffers that overlapping takes turns in, there is only one.
        is_pipeline = kwargs.get("pipeline_parallel", False)
        with overridden(optimizer, "overlap_comm", not (left_out and is_pipeline)):
            for parameter, group in left_out:
                give_zeros_if_unused(optimizer, parameter)
                optimizer.reduce_ready_partitions_and_remove_grads(parameter, group)
            epilogue()

    with overridden(optimizer, _EPILOGUE, hand_over_the_rest):
        return wrapped(optimizer, *args, **kwargs)


def _left_out(optimizer: Any) -> list[tuple[Any, int]]:
    """Whether or not they have a gradient here, since another rank may have one."""
    waiting = {entry[-1] for entry in bucketed(optimizer)}
    return [
        (parameter, group)
        for group, parameters in enumerate(optimizer.bit16_groups)
        for parameter in parameters
        if not optimizer.params_already_reduced[number := optimizer.get_param_id(parameter)]
        and number not in waiting
    ]


PATCH = Patch(
    name="zero1_overlap_unused",
    fault="A gradient that the last micro-batch did not add to is never reduced",
    trigger="ZeRO-1 with overlap_comm, and either accumulation with unused parameters or the "
    "pipeline engine",
    symptom=Symptom(("direction",), needs=("ZeRO-1", "accumulating")),
    harm=Harm.MICRO_BATCHES,
    upstream=(),
    package="deepspeed",
    affected=Releases(OLDEST, NEWEST),
    examine=_examine,
    hooks=(Hook(ZERO_MODULE, f"{ZERO}.reduce_gradients", _reduce, takes=("pipeline_parallel",)),),
)
