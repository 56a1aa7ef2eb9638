import math
from collections.abc import Iterable

from torch import Tensor


def norm_of(grads: Iterable[Tensor]) -> float:
    return math.hypot(*(float(grad.double().norm()) for grad in grads))
