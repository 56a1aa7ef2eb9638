"""What the samples of a group's ranks show about each parameter. Samples are rank by parameter."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...frameworks.megatron.sync import Sync
from ..sampling import SAMPLE_SIZE

# Parts of a large batch's gradient can be close, and bf16 kernels that are not deterministic
# differ by a few times 2**-8. Between these two bounds either may be the case.
_SAME = 1e-4
_DIFFERENT = 0.05
_SHARE_SAME = 7 / 8  # the rest may have been rounded the other way
_ROUNDING = 2**-6  # two steps of bf16
_ABOVE_NOISE = 10
_FEW_SAMPLES = 4

Flags = NDArray[np.bool_]


class GradientState(enum.IntEnum):
    COMPLETE, PARTIAL, CLOSE, ZERO, NOT_FINITE = range(5)


@dataclass(frozen=True)
class GradientStatistics:
    state: NDArray[np.int_]
    spread: NDArray[Any]
    """The largest distance between ranks, over the largest magnitude, as root mean squares."""
    is_weak: Flags
    """So few samples can be equal, or differ, by chance."""
    in_common: NDArray[Any]
    """The ranks' correlation: 0 for parts that have nothing in common, 1 for a complete gradient.
    It is 1 too if some elements are equal, or if there are too few to tell."""
    is_partly_complete: Flags
    """Many elements are the same on every rank, and others differ by more than rounding."""


@np.errstate(all="ignore")
def compare_gradients(samples: NDArray[Any], unreduced: Flags) -> GradientStatistics:
    most, least = samples.max(0).astype(np.float64), samples.min(0).astype(np.float64)
    magnitude, distance = np.maximum(most, -least), most - least
    gap = _length(distance)
    spread = gap / _length(magnitude)
    nonzero = np.count_nonzero(magnitude, axis=1)
    differing = np.count_nonzero(distance > _SAME * magnitude, axis=1)
    is_close = spread < _DIFFERENT
    is_same = (spread <= _SAME) | (is_close & (nonzero - differing >= _SHARE_SAME * nonzero))
    # A gradient that is zero in theory, such as a key bias's, is all noise, and so differs wholly.
    noise = gap[unreduced & is_close & (gap > 0)]
    if len(noise):
        is_close |= unreduced & (gap < _ABOVE_NOISE * np.median(noise))
    state = np.select(
        [~np.isfinite(gap), nonzero == 0, is_same, is_close],
        [GradientState.NOT_FINITE, GradientState.ZERO, GradientState.COMPLETE, GradientState.CLOSE],
        GradientState.PARTIAL,
    )
    rows = samples.astype(np.float64)
    own = np.einsum("rij,rij->i", rows, rows)
    in_common = (_length(rows.sum(0)) ** 2 - own) / ((len(rows) - 1) * own)
    identical = np.count_nonzero((distance == 0) & (magnitude > 0), axis=1)
    is_partly_complete = (identical >= np.maximum(_FEW_SAMPLES, nonzero / 2)) & (
        distance.max(1) > _ROUNDING * magnitude.max(1)
    )
    in_common = np.where((identical >= _FEW_SAMPLES) | (nonzero < 2 * _FEW_SAMPLES), 1, in_common)
    return GradientStatistics(state, spread, nonzero < _FEW_SAMPLES, in_common, is_partly_complete)


@np.errstate(all="ignore")
def compare_weights(samples: NDArray[Any], counts: NDArray[Any]) -> tuple[Flags, Flags]:
    """Whether they differ between ranks, and whether they vary enough for equality to tell."""
    first = samples[0]
    variation = _length(np.where(np.arange(SAMPLE_SIZE) < counts[:, None], first - first[:, :1], 0))
    return _length(samples.max(0) - samples.min(0)) > _SAME * variation, variation > 0


@np.errstate(all="ignore")
def observed_reduction(before: NDArray[Any], after: NDArray[Any]) -> Sync | None:
    """What other code than Megatron's did to one gradient, which it left equal on all ranks."""
    total = before.sum(0, dtype=np.float64)
    for reduction, expected in ((Sync.SUM, total), (Sync.AVERAGE, total / len(before))):
        if np.linalg.norm(after[0] - expected) < _DIFFERENT * np.linalg.norm(expected):
            return reduction
    return None


def _length(rows: NDArray[Any]) -> NDArray[Any]:
    length: NDArray[Any] = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return length
