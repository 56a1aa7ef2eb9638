"""A run of releases of one package."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version


@dataclass(frozen=True)
class Releases:
    first: str
    last: str

    def __str__(self) -> str:
        return f">={self.first},<={self.last}"

    def __contains__(self, version: str) -> bool:
        found = _release(version)
        return found is not None and Version(self.first) <= found <= Version(self.last)

    def start_after(self, version: str) -> bool:
        found = _release(version)
        return found is not None and found < Version(self.first)


def _release(version: str) -> Version | None:
    """A dev build, release candidate or local build counts as the release it is named for."""
    try:
        return Version(Version(version).base_version)
    except InvalidVersion:
        return None
