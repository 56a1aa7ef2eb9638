"""Few jobs that between them have every possible pair of values of two settings."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

Job = TypeVar("Job", bound=tuple[Hashable, ...])


def covering(jobs: Iterable[Job]) -> Iterator[Job]:
    """Each next one is the first of `jobs` with the most pairs that no earlier one has."""
    pairs = {job: {*itertools.combinations(enumerate(job), 2)} for job in jobs}
    missing = set[object]().union(*pairs.values())
    while missing:
        best = max(pairs, key=lambda job: len(pairs[job] & missing))
        missing -= pairs[best]
        yield best
