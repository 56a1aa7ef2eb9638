"""Which releases of Transformer Engine the kernels serve, and one error for the others."""

import functools
import importlib
import importlib.metadata
import inspect
import re
from collections.abc import Callable
from typing import Any

_OLDEST, _NEWEST_TESTED = (2, 5), (2, 21)


def installed() -> str:
    return importlib.metadata.version("transformer_engine")


def _not_served(reason: str) -> RuntimeError:
    oldest, newest = (".".join(map(str, release)) for release in (_OLDEST, _NEWEST_TESTED))
    return RuntimeError(
        f"the CPU stack cannot serve Transformer Engine {installed()}: {reason}. "
        f"It knows {oldest} to {newest}"
    )


def refuse_if_too_old() -> None:
    if tuple(map(int, re.findall(r"\d+", installed())[:2])) < _OLDEST:
        raise _not_served("importing it loads its compiled extension")


def import_or_refuse() -> None:
    """A newer release is given its chance."""
    try:
        importlib.import_module("transformer_engine.pytorch")
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise _not_served(f"importing it raises {error!r}") from error


def checking_arguments(kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except TypeError:
            try:
                inspect.signature(kernel).bind(*args, **kwargs)
            except TypeError as mismatch:
                raise _not_served(f"its call to {kernel.__name__} has {mismatch}") from None
            raise

    return call
