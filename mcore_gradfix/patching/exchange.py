"""Collectives on small host data. Each is at most two collectives, whatever the ranks bring.

Sizes travel first, so ranks that hold different things never wait for each other. Only plain
tensor collectives are used, on the training device, which NCCL and HCCL have as gloo does.
"""

import json
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


def gather(group: Any, own: bytes) -> list[bytes]:
    """Every rank's bytes, in the group's order. A group of `None` is this rank alone."""
    if group is None or group.size() == 1:
        return [own]
    sizes = _all_gather(group, np.array([len(own)], np.int32))[:, 0]
    if not sizes.any():
        return [b""] * len(sizes)
    padded = np.zeros(sizes.max(), np.uint8)
    padded[: len(own)] = np.frombuffer(own, np.uint8)
    parts = _all_gather(group, padded)
    return [part[:size].tobytes() for part, size in zip(parts, sizes, strict=True)]


def union(groups: Iterable[Any], own: Iterable[tuple[Any, ...]]) -> set[tuple[Any, ...]]:
    """The tuples of JSON scalars that any rank has, on the grid that these groups span."""
    found = set(own)
    for group in groups:
        packed = zlib.compress(json.dumps(sorted(found, key=repr)).encode(), 1) if found else b""
        for theirs in set(gather(group, packed)) - {b"", packed}:
            found.update(map(tuple, json.loads(zlib.decompress(theirs))))
    return found


def extremes(group: Any, table: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each entry's least and greatest value, at a cost that does not grow with the group.

    Entries must not be negative. A rank with fewer rows than another counts as having -1 there.
    """
    (rows,) = _maximum(group, np.array([len(table)], np.int32))
    padded = np.full((max(1, rows), table.shape[1]), -1, np.int32)
    padded[: len(table)] = table
    negated_least, greatest = _maximum(group, np.stack((-padded, padded)))[:, : len(table)]
    return -negated_least, greatest


def _all_gather(group: Any, own: NDArray[Any]) -> NDArray[Any]:
    sent = _on_device(own)
    received = sent.new_empty((group.size(), len(own)))
    dist.all_gather(list(received), sent, group=group)
    return received.cpu().numpy()


def _maximum(group: Any, own: NDArray[Any]) -> NDArray[Any]:
    values = _on_device(own)
    dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
    return values.cpu().numpy()


def _on_device(values: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(values).to(torch.cuda.current_device())
