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
from collections.abc import Callable, Sequence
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


def _digest(values: Sequence[Any]) -> int:
    return zlib.crc32(json.dumps(list(values)).encode())


def _tally_key(patches: list[str]) -> str:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store may outlive a restart
    return f"mcore_gradfix/tally/{attempt}/{_digest(patches)}"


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
    """Have no roll call go on waiting for this rank."""
    if _entry.patches is not None and (store := _entry.store()) is not None:
        with contextlib.suppress(RuntimeError):  # at the end of a job, its server may be gone
            store.add(_tally_key(_entry.patches), -1)
    _entry.patches = None


def roll_call(ranks: Sequence[int] | None) -> str | None:
    """Why these ranks must not use collectives, or `None` once all are here and set up alike.

    Each has to come in person: one that is still behind may yet call `revert()`. Where the ranks
    are not known, it can only ask whether the whole job is set up alike at this moment.
    The first rank to decide does so for all, so a timeout cannot split them.
    """
    store, patches = _entry.store(), _entry.patches
    if store is None or patches is None:
        return "this rank has not applied the patches to its model"
    company = f"{_tally_key(patches)}/{_digest(ranks or ())}"
    _entry.roll_calls[company] += 1
    call = f"{company}/{_entry.roll_calls[company]}"
    if ranks is None:
        proposal = _await(store, patches, call, _tally_key(patches), _world_size())
    else:
        store.add(f"{call}/arrived", 1)
        proposal = _await(store, patches, call, f"{call}/arrived", len(ranks))
    decided: str | None = json.loads(store.compare_set(call, "", json.dumps(proposal)))
    return decided


def _await(store: Any, patches: list[str], decision: str, counter: str, size: int) -> str | None:
    """A slow rank gets as long as torch would give it, provided that all are still set up alike."""
    start = last_alike = time.monotonic()
    patience = store.timeout.total_seconds()
    while (count := store.add(counter, 0)) < size and not store.check([decision]):
        now = time.monotonic()
        if (alike := store.add(_tally_key(patches), 0)) >= _world_size():
            last_alike = now
        elif now - last_alike > _WAIT_SECONDS:
            return _difference(patches, alike)
        if now - start > patience:
            return f"only {count} of {size} ranks reached this step within {patience:g} s"
        time.sleep(min(0.05, (now - start) / 2))  # ranks in step are not held up
    return None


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
