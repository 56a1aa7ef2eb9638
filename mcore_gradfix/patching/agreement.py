"""Notice ranks that have different patches, which would train wrongly or hang.

A collective would itself hang on a rank that never called `apply()`. So each rank writes its
patches to torch's key-value store, and reads its next neighbour's for a bounded time. Code of
ours that needs collectives first holds a roll call in the same store.
"""

import contextlib
import json
import os
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .context import Context

_WAIT_SECONDS = 5.0
_GROUPS = ("tp_group", "dp_cp_group", "pp_group")  # whose ranks all wrap this model


@dataclass
class _Entry:
    """What this rank has written to one store."""

    store: Callable[[], Any] = lambda: None
    """Weakly, or its server would outlive the process group."""
    patches: list[str] | None = None
    roll_calls: Counter[str] = field(default_factory=Counter)


_entry = _Entry()


def _store() -> Any:
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def _key(rank: int) -> str:
    return f"mcore_gradfix/patches/{rank}"


def _tally_key(patches: list[str]) -> str:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store may outlive a restart
    return f"mcore_gradfix/tally/{attempt}/{zlib.crc32(json.dumps(patches).encode())}"


def publish(patches: list[str]) -> None:
    global _entry
    import torch.distributed as dist

    if not dist.is_initialized():
        return
    if _entry.store() is not (store := _store()):
        _entry = _Entry(weakref.ref(store))
    if _entry.patches != patches:
        withdraw()
        store.set(_key(dist.get_rank()), json.dumps(patches))
        store.add(_tally_key(patches), 1)
        _entry.patches = patches


def withdraw() -> None:
    """Have no later roll call count on this rank."""
    if _entry.patches is not None and (store := _entry.store()) is not None:
        with contextlib.suppress(RuntimeError):  # at the end of a job, its server may be gone
            store.add(_tally_key(_entry.patches), -1)
    _entry.patches = None


def roll_call() -> str | None:
    """How the job's ranks differ, or `None` if all are set up alike and may use collectives.

    The first rank to decide does so for all, so a timeout cannot split them.
    """
    store, patches = _entry.store(), _entry.patches
    if store is None or patches is None:
        return "this rank has not applied the patches to its model"
    tally = _tally_key(patches)
    _entry.roll_calls[tally] += 1
    decision = f"{tally}/decision/{_entry.roll_calls[tally]}"
    deadline = time.monotonic() + _WAIT_SECONDS
    while (present := store.add(tally, 0)) < _world_size() and time.monotonic() < deadline:
        time.sleep(0.05)
    proposal = None if present >= _world_size() else _difference(patches, present)
    decided: str | None = json.loads(store.compare_set(decision, "", json.dumps(proposal)))
    return decided


def _world_size() -> int:
    import torch.distributed as dist

    return dist.get_world_size()


def _difference(patches: list[str], present: int) -> str:
    alike = f"only {present} of {_world_size()} ranks have these patches and options"
    for rank in range(_world_size()):
        if (theirs := _read(rank)) is None:
            return f"{alike}; rank {rank} has not applied any to a Megatron model"
        if theirs != patches:
            return f"{alike}; rank {rank} differs in {', '.join(sorted({*theirs} ^ {*patches}))}"
    return alike


def compare_with_neighbours(context: Context, model: Any, patches: list[str]) -> None:
    """Going round each ring, some rank that has our patches is followed by one that does not."""
    deadline = time.monotonic() + _WAIT_SECONDS
    for rank in sorted(_neighbours(model)):
        while (theirs := _read(rank)) != patches and time.monotonic() < deadline:
            time.sleep(0.05)
        if theirs is None:
            context.warn(
                f"rank {rank} has not applied the patches, or is more than {_WAIT_SECONDS:g} s "
                "behind; ranks that differ train wrongly or hang"
            )
        elif theirs != patches:
            context.warn(
                f"this rank and rank {rank} differ in {', '.join(sorted({*theirs} ^ {*patches}))}; "
                "they will train wrongly or hang"
            )


def _neighbours(model: Any) -> set[int]:
    import torch.distributed as dist

    found = set()
    for group in (vars(model).get(name) for name in _GROUPS):
        if isinstance(group, dist.ProcessGroup) and group.size() > 1:
            found.add(dist.get_global_rank(group, (group.rank() + 1) % group.size()))
    return found


def _read(rank: int) -> list[str] | None:
    store = _store()
    return json.loads(store.get(_key(rank))) if store.check([_key(rank)]) else None
