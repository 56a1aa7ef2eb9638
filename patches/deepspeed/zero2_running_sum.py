"""Keep ZeRO-1's and ZeRO-2's running sum of reduced gradients until the optimizer has stepped.

Up to 0.18.2, each micro-batch starts the sum anew, because the test for an earlier one looks at
the wrong attribute. Up to 0.19.9, the sum is dropped at the accumulation boundary, so a second
`backward` there starts it anew.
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
    target,
    unknown,
)
from mcore_gradfix.patching.trial import Inert, Trial, trial_of

from ._engine import UPSTREAM, ZERO, ZERO_MODULE, Off
from ._zero import Boundary

_EPILOGUE = f"{ZERO}.independent_gradient_partition_epilogue"


@trial_of(ZERO_MODULE, _EPILOGUE)
def _examine(epilogue: Any) -> Examination:
    """Tried on three micro-batches, of which the last two are at the boundary."""
    import torch

    quiet = ("report_ipg_memory_usage", "reduce_ipg_grads", "_release_ipg_buffers", "zero_grad")
    with Trial(_EPILOGUE, see_memory_usage=Inert(), get_accelerator=Inert()) as trial:
        sums: dict[int, Any] = {}
        new: Any = None
        optimizer = trial.instance(
            target(ZERO_MODULE, ZERO),
            **dict.fromkeys((*quiet, "_use_compact_grad_partition_buffer"), Off()),
            **{name: [[]] for name in ("bit16_groups", "params_in_partition")},
            **{name: [0] for name in ("first_offset", "partition_size", "params_already_reduced")},
            cpu_offload=False,
            averaged_gradients={},
            all_grad_tensors=sums,
            get_all_grad_tensors=lambda *_, **__: [new],
            get_flat_partition=lambda *_, **__: sums.get(0) or [new],
        )
        for value, is_boundary in ((1.0, False), (4.0, True), (16.0, True)):
            new = torch.tensor(value)
            optimizer.is_gradient_accumulation_boundary = Boundary(is_boundary)
            trial.copy(epilogue)(optimizer)
            if is_boundary and (total := float(optimizer.averaged_gradients[0][0])) == value:
                return faulty("the sum has only the last micro-batch")
    if total == 1 + 4 + 16:
        return fixed("this release keeps every micro-batch in the sum")
    return unknown(f"{_EPILOGUE} adds micro-batches up in a way that we do not know")


def _epilogue(context: Context, wrapped: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer.cpu_offload:
        return wrapped(optimizer, *args, **kwargs)
    sums, final = optimizer.all_grad_tensors, optimizer.averaged_gradients
    earlier = [group for group, held in sums.items() if held is not None]
    # The older test for an earlier micro-batch looks here.
    placeholders = {group: sums[group] for group in earlier if final.get(group) is None}
    final.update(placeholders)
    kept: dict[int, Any] = {}
    cut = optimizer.get_flat_partition

    def keep_and_cut(*args: Any, **kwargs: Any) -> Any:
        kept[kwargs["param_group_idx"]] = sums[kwargs["param_group_idx"]]
        return cut(*args, **kwargs)

    with overridden(optimizer, "get_flat_partition", keep_and_cut):
        result = wrapped(optimizer, *args, **kwargs)
    final.update(dict.fromkeys(placeholders.keys() - kept.keys()))
    sums.update(kept)  # the partition is views of these, so it costs no memory. `step` drops both
    if earlier:
        parameters = (each for group in optimizer.bit16_groups for each in group)
        context.changed_in(optimizer, "kept in the sum over a step's backward passes", parameters)
    return result


PATCH = Patch(
    name="zero2_running_sum",
    fault="Only the last micro-batch reaches the step",
    trigger="ZeRO-2 with accumulation, up to 0.18.2. After that, ZeRO-1 or ZeRO-2 with several "
    "backward calls before one step",
    symptom=Symptom(("direction",), needs=("ZeRO-1|ZeRO-2",)),
    harm=Harm.MICRO_BATCHES,
    upstream=(f"{UPSTREAM}/issues/7718", "https://github.com/allenai/open-instruct/pull/1498"),
    package="deepspeed",
    affected=Releases("0.17.6", "0.19.9"),
    examine=_examine,
    hooks=(Hook(ZERO_MODULE, _EPILOGUE, _epilogue),),
)
