"""The two features of Python 3.12 that megatron-core 0.19 and later use."""

import sys
import typing
import warnings
from typing import Any

import typing_extensions


def backfill() -> None:
    if sys.version_info >= (3, 12):
        return
    warn = warnings.warn

    def warn_without_prefixes(
        message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **_: Any
    ) -> None:
        warn(message, category, stacklevel + 1, source)

    vars(typing).update(override=typing_extensions.override)
    vars(warnings).update(warn=warn_without_prefixes)
