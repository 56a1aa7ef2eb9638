"""Notice ranks that have different patches, which would train wrongly or hang.

A collective would itself hang on a rank that never called `apply()`. So each rank writes its
patches to torch's key-value store, and reads its next neighbour's for a bounded time.
"""

import time
from typing import Any

from .context import Context

_WAIT_SECONDS = 5.0
_GROUPS = ("tp_group", "dp_cp_group", "pp_group")  # whose ranks all wrap this model


def _store() -> Any:
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_default_store()


def _key(rank: int) -> str:
    return f"mcore_gradfix/patches/{rank}"


def publish(patches: list[str]) -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        _store().set(_key(dist.get_rank()), " ".join(patches))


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
    return store.get(_key(rank)).decode().split() if store.check([_key(rank)]) else None
