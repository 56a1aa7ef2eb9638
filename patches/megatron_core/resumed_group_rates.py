"""Give each parameter group of a resumed job its own learning rate back.

Megatron finds a group in the checkpoint by a key that lacks the rate. Groups that differ only in
their rates therefore all get the last one's. The patch tells them apart by their rates, or by their
order if the command now gives others.

A job that was resumed without the patch has saved the wrong rates. They stay, as saved rates do.

To see it, resume `megatron sft --lr 1e-4 --vit_lr 1e-6`, and print each group's `max_lr`.
"""

from typing import Any

from mcore_gradfix.frameworks.megatron.optimizers import OPTIMIZER_MODULE
from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    faulty,
    fixed,
    unknown,
)
from mcore_gradfix.patching.trial import Trial, trial_of

from ._param_groups import KIND, Group, saved_as, values_of

_MATCH = "MegatronOptimizer._filter_and_reorder_param_groups"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer"


@trial_of(OPTIMIZER_MODULE, _MATCH)
def _examine(match: Any) -> Examination:
    def groups() -> list[dict[str, Any]]:
        return [{**dict.fromkeys(KIND, 1), "params": [], "max_lr": n, "min_lr": 0} for n in (1, 2)]

    with Trial(_MATCH) as trial:
        rates = [group["max_lr"] for group in trial.copy(match)(groups(), groups())]
    if rates == [2, 2]:
        return faulty("groups that differ only in their rates all get the last one's")
    if rates == [1, 2]:
        return fixed("this release tells groups apart by their rates")
    return unknown(f"{_MATCH} matches groups in a way that we do not know")


def _found_wrongly(context: Context, own: list[Group], saved: list[Group]) -> list[Group] | None:
    """The right groups, unless Megatron finds them itself, or has an error of its own to raise."""
    last = {values_of(group, KIND): group for group in saved}
    found = [each for each in saved_as(own, saved) if each is not None]
    if len(found) < len(own) or all(each is last[values_of(each, KIND)] for each in found):
        return None
    context.note("gave each parameter group its own saved rate (was another's)", log=True)
    return found


def _match(context: Context, wrapped: Any, current_groups: Any, state_dict_groups: Any) -> Any:
    if (found := _found_wrongly(context, current_groups, state_dict_groups)) is None:
        return wrapped(current_groups, state_dict_groups)
    # torch pairs a group's saved states with its parameters by place, so those keep their order.
    pairs = zip(found, state_dict_groups, strict=False)
    return [{**group, "params": at_its_place["params"]} for group, at_its_place in pairs]


def _load_distributed(context: Context, wrapped: Any, optimizer: Any, state_dict: Any) -> Any:
    saved = state_dict.get("optimizer", {}).get("param_groups")
    found = saved and _found_wrongly(context, optimizer.optimizer.param_groups, saved)
    result = wrapped(optimizer, state_dict)
    for own, group in zip(optimizer.optimizer.param_groups, found or (), strict=False):
        own.update({key: value for key, value in group.items() if key != "params"})
    return result


PATCH = Patch(
    name="resumed_group_rates",
    fault="A resumed job's parameter groups get each other's learning rates",
    trigger="Resuming a job with several rates, such as vit_lr, aligner_lr or decoupled_lr",
    harm={Harm.ANOTHER_START: "", Harm.CRASH: ""},
    upstream=(),
    package="megatron-core",
    affected=Releases("0.16.0", "0.18.2"),
    examine=_examine,
    hooks=(
        Hook(OPTIMIZER_MODULE, _MATCH, _match, takes=("current_groups", "state_dict_groups")),
        Hook(
            _DISTRIBUTED,
            "DistributedOptimizer.load_state_dict",
            _load_distributed,
            takes=("state_dict",),
        ),
    ),
)
