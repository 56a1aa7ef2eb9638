"""Ratios of paired samples, with their intervals."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

Interval = Mapping[str, float]

_CONFIDENCE = 0.95


def ratio(over: Sequence[float], under: Sequence[float]) -> dict[str, float]:
    """The median ratio with its 95% interval, by the sign test, and the extremes.

    With fewer than six pairs there is no such interval, and it is the whole range.
    """
    ratios = sorted(a / b for a, b in zip(over, under, strict=True))
    count = len(ratios)
    tails = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count))
    cut = max(0, sum(2 * tail <= 1 - _CONFIDENCE for tail in tails) - 1)
    return {
        "median": statistics.median(ratios),
        "low": ratios[cut],
        "high": ratios[-1 - cut],
        "least": ratios[0],
        "most": ratios[-1],
    }


def against_control(samples: Mapping[str, Sequence[float]], base: str) -> dict[str, Interval]:
    return {name: ratio(each, samples[base]) for name, each in samples.items() if name != base}
