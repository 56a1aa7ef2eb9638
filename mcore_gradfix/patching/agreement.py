"""Notice ranks that have different patches, which would train wrongly or hang.

A collective would itself hang on a rank that never called `apply()`. So each rank keeps one key in
torch's store, with its choices, and code of ours that needs collectives first holds a roll call.
"""

import contextlib
import itertools
import math
import time
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .roll_call import Refusal, RollCall
from .store import Store, StoreError, default_store

_WAIT_SECONDS = 5.0
"""For a rank that is set up otherwise. It may be about to change."""
_PATIENCE_SECONDS = 20.0
"""For one that is only slow. Far below the time after which its peers' collectives give up."""


@dataclass
class _Entry:
    """What this rank has written to one store."""

    store: Callable[[], Any] = lambda: None
    """Weakly, or its server would outlive the process group."""
    choices: list[str] | None = None
    failure: str = "this rank has not applied the patches to its model"


_entry = _Entry()


def _rank() -> int:
    import torch.distributed as dist

    return dist.get_rank()


def _key(rank: int) -> str:
    """A rank writes its own before any step, over whatever an earlier attempt of the job left."""
    return f"rank/{rank}"


def _read(rank: int) -> dict[str, Any]:
    return Store().read(_key(rank)) or {}


def publish(choices: list[str]) -> None:
    global _entry
    import torch.distributed as dist

    if not dist.is_initialized():
        return
    try:
        if _entry.store() is not (store := default_store()):
            _entry = _Entry(weakref.ref(store))
        if _entry.choices != choices:
            _entry.choices = None
            Store().write(_key(_rank()), {"choices": choices})
            Store().try_out(f"{_key(_rank())}/trial")
            _entry.choices = choices
    except Exception as error:
        _entry.failure = str(error)


def withdraw() -> None:
    """Have no roll call go on waiting for this rank."""
    if _entry.choices is not None and _entry.store() is not None:
        with contextlib.suppress(Exception):  # at the end of a job, the group may be gone
            Store().write(_key(_rank()), None)
    _entry.choices = None


def _name(*parts: Any) -> str:
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def roll_call(ranks: Sequence[int], occasion: str) -> Refusal | None:
    """Why these ranks must not use collectives, or `None` once all are here and set up alike."""
    if (choices := _entry.choices) is None:
        return Refusal(_entry.failure, store_failed=True)
    attendance = attend(ranks, occasion, choices)
    while True:
        try:
            time.sleep(next(attendance))
        except StopIteration as end:
            refusal: Refusal | None = end.value
            return refusal


def attend(
    ranks: Sequence[int], occasion: str, choices: list[str]
) -> Generator[float, None, Refusal | None]:
    """This rank's part in a roll call. It yields the seconds to sleep meanwhile."""
    name = _name(ranks, occasion, choices)

    def difference(rank: int) -> str | None:
        entry = _read(rank)
        if (theirs := entry.get("choices")) is None:
            return f"rank {rank} has not applied any patches to a model, or cannot say so"
        if theirs != choices:
            return f"rank {rank} differs in {_apart(theirs, choices)}"
        return entry.get(name)

    call = RollCall(Store(), name, ranks, _rank(), difference, _WAIT_SECONDS, _PATIENCE_SECONDS)
    yield from call.pauses()
    if call.refusal and call.refusal.ranks_differ and _rank() == ranks[0]:
        with contextlib.suppress(StoreError):  # for those who come after the call is over
            Store().write(_key(ranks[0]), {"choices": choices, name: call.refusal.why})
    return call.refusal


def all_ask_for(ranks: Sequence[int], wanted: Any, has_it: Callable[[list[str]], bool]) -> bool:
    """Whether the other ranks make this change now too, or have made it: `has_it(their choices)`.

    Without a store to ask, they are taken to.
    """
    name, start = _name(ranks, "change", wanted), time.monotonic()
    call = RollCall(Store(), name, ranks, _rank(), lambda _: None, 0, _PATIENCE_SECONDS / 2)
    neighbour = ranks[(ranks.index(_rank()) + 1) % len(ranks)]
    try:
        Store().try_out(f"{_key(_rank())}/trial")
        with contextlib.closing(call.pauses()) as pauses:
            for pause in pauses:
                time.sleep(pause)
                # Not at once: what it shows may be from before a change that we have just made.
                is_settled = time.monotonic() - start > _WAIT_SECONDS / 5
                if is_settled and has_it(_read(neighbour).get("choices", [])):
                    return True
    except StoreError:
        return True
    return call.refusal is None or call.refusal.store_failed


def choices_of(rank: int) -> list[str] | None:
    """`None` for a rank that has applied no patches to a model, so far."""
    choices: list[str] | None = _read(rank).get("choices")
    return choices


def meet(
    ranks: Sequence[int],
    occasion: str,
    difference: Callable[[int], str | None],
    veto: Callable[[], str | None],
) -> Refusal | None:
    """A roll call that ranks attend whatever their choices are."""
    if _entry.choices is None:
        return Refusal(_entry.failure, store_failed=True)
    name = _name(ranks, occasion)
    call = RollCall(
        Store(), name, ranks, _rank(), difference, _WAIT_SECONDS, _PATIENCE_SECONDS, veto
    )
    for pause in call.pauses():
        time.sleep(pause)
    return call.refusal


def _apart(theirs: list[str], ours: list[str]) -> str:
    return ", ".join(sorted({*theirs} ^ {*ours}))


def ranks_on(axes: Iterable[Any]) -> Sequence[int]:
    """The ranks of the grid that these groups of this rank span.

    A rank knows only its own groups, but frameworks lay the others out in parallel to them. Where
    that is not so, ranks get different answers, and a roll call among them fails. With a group
    that is not known, they are taken to span the job.
    """
    import torch.distributed as dist

    own, world = _rank(), dist.get_world_size()
    members = [range(world) if a is None else dist.get_process_group_ranks(a) for a in axes]
    if math.prod(map(len, members)) >= world:
        return range(world)
    return sorted({own + sum(at) - own * len(at) for at in itertools.product(*members)})
