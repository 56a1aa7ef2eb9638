"""Megatron's reduction of replicated parameters over TP, and which tags it heeds, by a trial."""

from types import SimpleNamespace
from typing import Any

from ...patching.declaration import Unsupported
from ...patching.trial import Blank, Trial, trial_of
from .sync import ALWAYS_SUM_TAG, TAGS, Sync

# Launchers import `finalize_model_grads` by name before we run, so its helper is wrapped instead.
REDUCTION_MODULE = "megatron.core.distributed.finalize_model_grads"
REDUCTION = "_allreduce_non_tensor_model_parallel_grads"
_AVERAGE_TAG, _SUM_TAG = TAGS


def heeds_the_tags() -> bool:
    """Whether it is seen to sum and to average as the tags that the patches set say."""
    try:
        return _heeds_the_tags()
    except Unsupported:  # it is no Python function
        return False


@trial_of(REDUCTION_MODULE, REDUCTION)
def _heeds_the_tags(reduction: Any) -> bool:
    found = (_tried(reduction, tag, sequence_parallel=True) for tag in (_SUM_TAG, _AVERAGE_TAG))
    return [*found] == [Sync.SUM, Sync.AVERAGE]


@trial_of(REDUCTION_MODULE, REDUCTION)
def megatron_sums_without_sp(reduction: Any) -> bool | None:
    """Whether it heeds the tag for that. `None` if it is code that we do not know."""
    if _tried(reduction, _SUM_TAG, sequence_parallel=True) is not Sync.SUM:
        return None  # the trial shows nothing
    found = _tried(reduction, ALWAYS_SUM_TAG, sequence_parallel=False)
    return None if found is None else found is Sync.SUM


def _tried(reduction: Any, tag: str, sequence_parallel: bool) -> Sync | None:
    """What it does with a gradient of 1 that has this tag, and is 3 on the other rank."""
    import torch

    def all_reduce(tensor: Any, op: Any = None, **_: Any) -> None:
        tensor.add_(3).div_(2 if op == torch.distributed.ReduceOp.AVG else 1)

    pair = Blank(size=lambda: 2)
    stand_ins = {"get_tensor_model_parallel_group_if_none": lambda _: pair}
    try:
        with Trial(REDUCTION, {"all_reduce": all_reduce}, **stand_ins) as trial:
            parameter = torch.ones(1, requires_grad=True)
            vars(parameter).update({tag: True, "main_grad": torch.ones(1)})
            chunk = view_of(Blank(ddp_config=Blank()), [parameter])
            trial.copy(reduction)([chunk], Blank(sequence_parallel=sequence_parallel), pair)
            result = float(vars(parameter)["main_grad"])
    except Unsupported:
        return None
    return {1.0: Sync.NONE, 2.0: Sync.AVERAGE, 4.0: Sync.SUM}.get(result)


def view_of(chunk: Any, parameters: list[Any]) -> Any:
    """All that the reduction reads of a model chunk, with these parameters alone."""
    named = [("", parameter) for parameter in parameters]
    return SimpleNamespace(ddp_config=chunk.ddp_config, named_parameters=lambda: named)
