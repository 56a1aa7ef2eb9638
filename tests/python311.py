"""The two features of Python 3.12 that megatron-core 0.19 and later use."""

import sys
import typing
import warnings

import typing_extensions


def backfill():
    if sys.version_info >= (3, 12):
        return
    warn = warnings.warn

    def warn_without_prefixes(message, category=None, stacklevel=1, source=None, **_):
        warn(message, category, stacklevel + 1, source)

    typing.override, warnings.warn = typing_extensions.override, warn_without_prefixes
