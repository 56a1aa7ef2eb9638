"""Rows of numbers about parameters, gathered from a group and lined up by name."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..patching.exchange import gather
from .inventory import Entry


@dataclass(frozen=True)
class Peers:
    """The ranks that hold either replicas of a parameter or its other shards."""

    label: str
    group: Any
    stride: int = 1
    hold_copies: bool = False
    """Whether they are known to hold the same shard."""

    @property
    def size(self) -> int:
        return 1 if self.group is None else int(self.group.size()) // self.stride

    def gather(self, rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Each peer's rows in this rank's order, and whether all have each. Rows have an `id`."""
        parts = gather(self.group, rows.tobytes())
        if self.stride > 1:
            parts = parts[self.group.rank() % self.stride :: self.stride]
        found, everywhere = np.zeros((len(parts), len(rows)), rows.dtype), np.ones(len(rows), bool)
        for rank, part in enumerate(parts):
            theirs = np.frombuffer(part, rows.dtype)
            if np.array_equal(theirs["id"], rows["id"]):
                found[rank] = theirs
                continue
            _, here, there = np.intersect1d(rows["id"], theirs["id"], return_indices=True)
            found[rank, here] = theirs[there]
            everywhere &= np.isin(rows["id"], theirs["id"])
        return found, everywhere


def ids_of(entries: Sequence[Entry]) -> NDArray[np.uint64]:
    """Python's own hash of a string differs between processes."""
    names = [f"{entry.key[0]} {entry.key[1]}".encode(errors="replace") for entry in entries]
    return np.array([zlib.crc32(name) << 32 | zlib.crc32(name[::-1]) for name in names], np.uint64)
