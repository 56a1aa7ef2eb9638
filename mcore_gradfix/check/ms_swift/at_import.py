"""A command's variables that the frameworks read as they are imported, before any rank runs."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from unittest import mock

from ..errors import CheckError

_NAMES = ("USE_MCORE_GDN",)


@contextlib.contextmanager
def set_for_the_import(variables: Mapping[str, str]) -> Iterator[None]:
    new = {
        n: variables[n] for n in _NAMES if variables.get(n, os.environ.get(n)) != os.environ.get(n)
    }
    if new and "mcore_bridge.model" in sys.modules:
        raise CheckError(
            f"mcore-bridge is imported already, so set {', '.join(new)} before Python starts"
        )
    with mock.patch.dict(os.environ, new) if new else contextlib.nullcontext():
        yield
