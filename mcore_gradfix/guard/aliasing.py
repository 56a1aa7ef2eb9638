"""No two gradients may overlap in memory."""

from collections.abc import Iterator, Sequence

from .causes import Cause, Note
from .inventory import Entry


def judge(entries: Sequence[Entry]) -> Iterator[Note]:
    """`entries` have contiguous gradients on one device."""
    starts = [entry.gradient.data_ptr() for entry in entries]
    furthest, end = None, 0
    for row in sorted(range(len(entries)), key=starts.__getitem__):
        entry, start = entries[row], starts[row]
        if furthest and start < end:
            yield from (each.note(Cause.SAME_MEMORY) for each in (furthest, entry))
        if (own_end := start + entry.gradient.nbytes) > end:
            furthest, end = entry, own_end
