"""How far rounding can move a gradient, from the coarsest dtype that either run computes in.

Each rounding is off by up to `u` of the value, and a gradient has been through some hundreds,
whose errors add up like a random walk. Most of that turns the gradient and hardly changes its
length, so the norm gets the tighter limit.
"""

import math
from dataclasses import dataclass

_UNIT_ROUNDOFF = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-4}
_LEAST = 1e-4
"""That of `check` in fp32."""
MOST = 0.5
"""Any more, and a gradient with half of its tokens missing would pass."""


@dataclass(frozen=True)
class Tolerance:
    dtype: str
    scale: float
    """For the ratio of the norms."""
    error: float
    """For the norm of the difference, over the norm."""
    noise: float
    """What rounding alone leaves of a gradient that should be zero, over the typical gradient."""

    @classmethod
    def of(cls, dtype: str, step: int = 1) -> "Tolerance":
        u = _UNIT_ROUNDOFF[dtype]
        scale, error = (max(_LEAST, times * u) for times in (16, 32))
        if step > 1:
            # Adam's first updates are near lr * sign(g). An error of e flips a share e of the
            # signs, which moves the update by the root of e.
            scale, error = math.sqrt(scale), math.sqrt(error)
        noise = max(_LEAST / 16, 4 * u)
        return cls(dtype, min(scale, MOST / 2), min(error, MOST), noise)
