"""Which of a checkpoint's parameter groups a job's own group is."""

from collections.abc import Mapping, Sequence
from typing import Any

Group = Mapping[str, Any]

KIND = ("wd_mult", "lr_mult", "is_expert_parallel", "is_decoupled_lr")
"""All that Megatron goes by, before 0.19."""
_RATES = ("max_lr", "min_lr")


def values_of(group: Group, keys: Sequence[str]) -> tuple[Any, ...]:
    """NeMo renames some of the keys."""
    return tuple(group.get(key, group.get(f"pre_{key}")) for key in keys)


def saved_as(
    own: Sequence[Group], saved: Sequence[Group], kind: Sequence[str] = KIND
) -> list[Group | None]:
    """For each of `own`, or `None` if there is none of its kind.

    Among those of one kind the rates decide, since ranks may order their groups differently. If the
    job now has other rates, the order does.
    """

    def find(group: Group) -> Group | None:
        ours, theirs = (
            [each for each in groups if values_of(each, kind) == values_of(group, kind)]
            for groups in (own, saved)
        )
        rates = [values_of(each, _RATES) for each in theirs]
        is_one_each = len(ours) == len(theirs)
        wanted = [values_of(each, _RATES) for each in (ours if is_one_each else [group])]
        if all(rates.count(each) == 1 for each in wanted):
            return theirs[rates.index(values_of(group, _RATES))]
        if is_one_each:
            return theirs[[id(each) for each in ours].index(id(group))]
        return theirs[-1] if theirs else None

    return [*map(find, own)]
