"""A step's gradient must be the sum of its micro-batches' on all replicas, times one factor.

That factor is not judged: it is the job's own business how it scales its loss.
"""

import math

import numpy as np
from numpy.typing import NDArray

_LEAST_TOLERANCE = 0.02
_SIGMAS = 2

Table = NDArray[np.float64]


@np.errstate(all="ignore")
def wrong_rows(parts: Table, applied: Table, roundings: int, spacing: float) -> NDArray[np.bool_]:
    """`parts` is micro-batch by parameter by sample. `spacing` is that of the coarsest dtype."""
    expected = parts.sum(0)
    lengths = np.linalg.norm(expected, axis=1)
    ratios = np.linalg.norm(applied, axis=1)[lengths > 0] / lengths[lengths > 0]
    factor = float(np.median(ratios)) if len(ratios) else 1.0
    if factor == 0:
        return np.asarray(lengths > 0)
    # Parts that nearly cancel leave their rounding behind.
    size = np.maximum(lengths, np.sqrt(np.square(parts).sum((0, 2))))
    tolerance = max(_LEAST_TOLERANCE, _SIGMAS * spacing * math.sqrt(roundings))
    return np.asarray(np.linalg.norm(applied / factor - expected, axis=1) > tolerance * size)


@np.errstate(all="ignore")
def shares(parts: Table, applied: Table) -> list[float]:
    """Of each micro-batch, by least squares, beside the largest."""
    size = np.sqrt(np.square(parts).sum((0, 2)))[:, None]
    weights = np.where(size > 0, 1 / size, 0)
    known = (parts * weights).reshape(len(parts), -1).T
    found = np.linalg.lstsq(known, (applied * weights).ravel(), rcond=None)[0]
    return [round(float(each), 2) + 0.0 for each in found / (np.abs(found).max() or 1)]
