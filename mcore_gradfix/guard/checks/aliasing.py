"""No two gradients may overlap in memory."""

from collections.abc import Iterable, Iterator

from ..diagnoses import Diagnosis, Observation
from ..parameters import ParamInfo


def judge(params: Iterable[ParamInfo]) -> Iterator[Observation]:
    """`params` have contiguous gradients on one device."""
    furthest, end = None, 0
    for param in sorted(params, key=lambda each: each.gradient.data_ptr()):
        start = param.gradient.data_ptr()
        if furthest and start < end:
            yield from (each.observe(Diagnosis.SAME_MEMORY) for each in (furthest, param))
        if (own_end := start + param.gradient.nbytes) > end:
            furthest, end = param, own_end
