"""The released training stack on CPU ranks, with only the device and the kernels supplied.

Every sharding decision, parameter tag and collective comes from the frameworks' own code, so a
fault seen here is theirs. A training job imports this package only under `--cpu`.
"""

from .ranks import RankError, run_ranks
from .stack import install, preload

__all__ = ["RankError", "install", "is_installed", "preload", "run_ranks"]


def is_installed() -> bool:
    return install.cache_info().currsize > 0
