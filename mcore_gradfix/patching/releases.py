"""A run of releases of one package."""

import functools
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Releases:
    first: str
    last: str

    def __str__(self) -> str:
        return f">={self.first},<={self.last}"

    def __contains__(self, version: str) -> bool:
        found = _release(version)
        return found is not None and _release(self.first) <= found <= _release(self.last)


def is_older(version: str, than: str) -> bool:
    found = _release(version)
    return found is not None and found < _release(than)


@functools.cache
def _release(version: str) -> Any:
    """A dev build, release candidate or local build counts as the release it is named for."""
    from packaging.version import InvalidVersion, Version  # not importable yet from a `.pth` file

    try:
        return Version(Version(version).base_version)
    except InvalidVersion:
        return None
