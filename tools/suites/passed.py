"""Which tasks have passed on the checkout, exactly as it is now."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_NOT_SOURCE = ("__pycache__", "build", "dist")


class Passed:
    def __init__(self, checkout: Path, folder: Path) -> None:
        self._checkout, self._digest = checkout, _digest(checkout)
        self._file = folder / f"passed-{self._digest}.txt"

    def labels(self) -> set[str]:
        return {*self._file.read_text().splitlines()} if self._file.exists() else set()

    def note(self, label: str, has_passed: bool) -> None:
        """Unless a file was edited meanwhile: nobody knows which version the tests read."""
        if _digest(self._checkout) == self._digest:
            labels = self.labels() - {label} | ({label} if has_passed else set())
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text("".join(f"{each}\n" for each in sorted(labels)))


def _digest(checkout: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(_sources(checkout)):
        digest.update(bytes(path.relative_to(checkout)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _sources(checkout: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(checkout):
        folders[:] = filter(_is_source, folders)
        yield from (Path(folder, name) for name in files if _is_source(name))


def _is_source(name: str) -> bool:
    is_hidden = name.startswith(".") and name != ".ci"
    return not (is_hidden or name in _NOT_SOURCE or name.endswith(".egg-info"))
