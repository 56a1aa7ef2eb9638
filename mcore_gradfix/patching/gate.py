"""Keep a job that is known to be wrong from making an update, and tell all its ranks why.

The ranks of a model meet twice in its first step, through torch's store. Before the forward pass
they compare their patches, since ranks that differ would hang in the collectives that some add.
Before the update they also learn of each other's stops. Later steps ask nothing of other ranks.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from . import agreement
from .context import Context, GradfixError, own_rank, stops
from .store import StoreError

_REMEDY = "Give every rank the same release of mcore-gradfix, and the same apply() or variables"


class RankSetup(NamedTuple):
    """Of this rank."""

    choices: list[str]
    matters: Callable[[str], bool]
    """Whether a choice, made on only some ranks, can change this job."""
    has_acted: Callable[[], bool]
    """Whether a patch has changed something, which a rank without any then lacks."""


class Gate:
    def __init__(self, context: Context, setup: Callable[[], RankSetup]) -> None:
        self.context, self._setup = context, setup
        self._compared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stopped: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()
        """A stop stays with its model, so that another one may be built and trained."""

    def before_forward(self, model: Any, groups: Callable[[], Iterable[Any]]) -> None:
        """`groups` span the ranks that are here now, so not the other stages of a pipeline."""
        if model in self._compared or model in self._passed:
            return
        if len(ranks := _ranks_on(groups())) > 1:
            setup = self._setup()

            def absence(rank: int) -> str | None:
                if agreement.choices_of(rank) is not None:
                    return None
                return f"rank {rank} has not applied the patches, or is slow to build its model"

            refusal = agreement.meet(
                ranks, "first forward pass", absence, lambda: _difference(setup, _next(ranks))
            )
            if refusal and refusal.is_veto:
                raise GradfixError(refusal.why)
            if refusal and refusal.ranks_differ:
                self.context.warn(f"{refusal.why}; ranks that differ train wrongly or hang")
        self._compared.add(model)

    def about(self, model: Any, fix: Callable[[Any], None]) -> None:
        """What `fix` finds in this model stops no other."""
        before = {*stops}
        fix(model)
        for name in stops.keys() - before:
            self._stopped.setdefault(model, {})[name] = stops.pop(name)

    def before_update(
        self,
        chunks: Sequence[Any],
        groups: Callable[[], Iterable[Any]],
        synchronize: Callable[[], None],
    ) -> None:
        """Once the gradients are reduced."""
        model = chunks[0]
        if stops:
            self._stopped.setdefault(model, {}).update(stops)
            stops.clear()
        found = {name: why for each in chunks for name, why in self._stopped.get(each, {}).items()}
        why = "\n".join(found.values()) or None
        if model not in self._passed and len(ranks := _ranks_on(groups())) > 1:
            why = self._verdict_of_all(ranks, why, synchronize)
        if why:
            raise GradfixError(why)
        self._passed.add(model)

    def release(self, name: str) -> None:
        """The user has made a new choice about this patch."""
        for found in self._stopped.values():
            found.pop(name, None)

    def _verdict_of_all(
        self, ranks: Sequence[int], own: str | None, synchronize: Callable[[], None]
    ) -> str | None:
        setup, unpatched = self._setup(), set()

        def fault_of(rank: int) -> str | None:
            if agreement.choices_of(rank) != setup.choices:
                # The reduction is then over, so that rank is in this step, however slow it is.
                synchronize()
            if agreement.choices_of(rank) is not None:
                return _difference(setup, rank)
            unpatched.add(rank)
            if setup.has_acted():
                return f"rank {rank} has not applied the patches, which this job needs. {_REMEDY}"
            return None

        def absence(rank: int) -> str | None:
            return fault_of(rank) or (_NO_FAULT if rank in unpatched else None)

        refusal = agreement.meet(
            ranks, "first update", absence, lambda: own or _difference(setup, _next(ranks))
        )
        if refusal is None:
            return None
        if refusal.is_veto or (refusal.ranks_differ and refusal.why != _NO_FAULT):
            return own or refusal.why
        if refusal.store_failed:
            why = f"cannot tell whether all ranks have the same patches, since {refusal.why}"
            self.context.warn(why, may_raise=False)
            return own
        with contextlib.suppress(StoreError):  # not all came, so each rank judges for itself
            own = own or fault_of(_next(ranks))
        if unpatched and not own:
            self.context.warn(f"rank {min(unpatched)} has not applied the patches. {_REMEDY}")
        return own


_NO_FAULT = "a rank is unpatched"


def _ranks_on(groups: Iterable[Any]) -> Sequence[int]:
    groups = [*groups]
    if not groups:
        return ()
    import torch.distributed as dist

    return agreement.ranks_on(groups) if dist.is_initialized() else ()


def _next(ranks: Sequence[int]) -> int:
    """Going round the ranks, one that has a patch is followed by one that lacks it, if any does."""
    return ranks[(ranks.index(own_rank()) + 1) % len(ranks)]


def _difference(setup: RankSetup, rank: int) -> str | None:
    theirs = agreement.choices_of(rank)
    apart = sorted(filter(setup.matters, {*setup.choices} ^ {*(theirs or setup.choices)}))
    if not apart:
        return None
    return (
        f"rank {own_rank()} and rank {rank} differ in {', '.join(apart)}, so they would train "
        f"wrongly or hang. {_REMEDY}"
    )
