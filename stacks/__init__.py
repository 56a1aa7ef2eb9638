"""The pinned stacks of `stacks/`, and the folders that `make` builds from them."""

import importlib.metadata
from pathlib import Path

from mcore_gradfix.rigs.suites import BASE as BASE
from mcore_gradfix.rigs.suites import Suite

_ROOT = Path(__file__).parent.parent


def of(suite: Suite) -> list[str]:
    return [
        f"{stack}{plus}{ahead}"
        for pattern, plus, ahead in (each.partition("+") for each in suite.stack_patterns)
        for stack in sorted(path.stem for path in (_ROOT / "stacks").glob(f"{pattern}.txt"))
    ]


def folder_of(stack: str) -> Path:
    return _ROOT / ".venv" / "stacks" / stack


def python_of(stack: str) -> Path:
    """megatron-core installs only on Python 3.12 from 0.17 on, which its stack's file then says."""
    is_newer = "# Needs Python 3.12." in (_ROOT / "stacks" / f"{stack}.txt").read_text()
    return _ROOT / ".venv" / ("3.12" if is_newer else "") / "bin" / "python"


def pinned_in(stack: str) -> dict[str, str]:
    lines = (_ROOT / "stacks" / f"{stack}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if "==" in line)


def require(pins: dict[str, str]) -> None:
    """A stack whose folder is missing from the path would silently be the base stack."""
    for package, wanted in pins.items():
        if wanted != (found := importlib.metadata.version(package)):
            raise LookupError(f"{package} {found} is on the path, not {wanted}")
