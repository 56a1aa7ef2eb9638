"""The pinned stacks: which a suite has, what they pin, and where they are installed."""

import fnmatch
import importlib.metadata
import os
from collections.abc import Iterable
from pathlib import Path

from mcore_gradfix.rigs.suites import BASE as BASE
from mcore_gradfix.rigs.suites import ON_PYTHON_3_12, Selection, Suite

ROOT = Path(__file__).parent.parent
VENV = ROOT / ".venv"


def matching(pattern: str) -> list[str]:
    first, plus, ahead = pattern.partition("+")
    return sorted(f"{path.stem}{plus}{ahead}" for path in ROOT.glob(f"stacks/{first}.txt"))


def selections_of(suite: Suite) -> dict[str, Selection]:
    """By stack."""
    found: dict[str, Selection] = {}
    for each in suite.selections:
        in_matrix = (stack for pattern in each.matrix for stack in matching(pattern))
        for stack in (*each.whole, *each.spot, *in_matrix):
            found.setdefault(stack, each)
    return found


def of(suite: Suite) -> list[str]:
    """Those that its cases are proven on."""
    return sorted({suite.base, *selections_of(suite)})


def folder_of(stack: str) -> Path:
    return VENV / "stacks" / stack


def needs_python_3_12(stack: str) -> bool:
    first = stack.partition("+")[0]
    return any(fnmatch.fnmatch(first, pattern) for pattern in ON_PYTHON_3_12)


def python_of(stack: str) -> Path:
    return VENV / ("3.12" if needs_python_3_12(stack) else "") / "bin" / "python"


def variables_for(stack: str, ahead: Iterable[Path] = ()) -> dict[str, str]:
    """The environment of a process that runs on it."""
    folders = (*ahead, *map(folder_of, reversed(stack.split("+"))))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}


def pinned_in(stack: str) -> dict[str, str]:
    files = (ROOT / "stacks" / f"{layer}.txt" for layer in stack.split("+"))
    lines = (line for file in files for line in file.read_text().splitlines())
    return dict(line.split("==") for line in lines if "==" in line)


def require(pins: dict[str, str]) -> None:
    """A stack whose folder is missing from the path would silently be the base stack."""
    for package, wanted in pins.items():
        if wanted != (found := importlib.metadata.version(package)):
            raise LookupError(f"{package} {found} is on the path, not {wanted}")
