"""A benchmark's figures as JSON, with the command, versions and hardware that gave them."""

import contextlib
import json
import os
import platform
import re
import shlex
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mcore_gradfix.patching.introspection import installed_version

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "benchmarks" / "results"
FRAMEWORKS = ("torch", "megatron-core", "mcore-bridge", "transformer-engine", "peft")
_SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class Result:
    command: str
    hardware: str
    versions: dict[str, str]
    figures: Any


def save(name: str, figures: Any, packages: Sequence[str] = FRAMEWORKS) -> None:
    """Write `results/NAME.json`. The versions are those of `packages` on this process's path."""
    versions = {"Python": platform.python_version()}
    versions.update((package, installed_version(package) or "") for package in packages)
    text = json.dumps(asdict(Result(_command(), _hardware(), versions, figures)))
    rounded = json.loads(text, parse_float=lambda x: float(f"{float(x):.{_SIGNIFICANT_DIGITS}g}"))
    path = FOLDER / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_flat_lists(json.dumps(rounded, indent=1)) + "\n")


def load(name: str) -> Result:
    return Result(**json.loads((FOLDER / f"{name}.json").read_text()))


def spread(samples: Iterable[float]) -> dict[str, float]:
    ordered = sorted(samples)
    return {"median": statistics.median(ordered), "low": ordered[0], "high": ordered[-1]}


def _flat_lists(text: str) -> str:
    """A curve or a list of names takes one line. A string has no line breaks of its own."""
    return re.sub(r"\[\n[^][{}]+\n *\]", lambda flat: re.sub(r"\n *", "", flat[0]), text)


def _command() -> str:
    path = os.environ.get("PYTHONPATH")
    folders = os.pathsep.join(map(_portable, path.split(os.pathsep))) if path else ""
    prefix = [f"PYTHONPATH={folders}"] if folders else []
    return shlex.join([*prefix, "python", *map(_portable, sys.orig_argv[1:])])


def _portable(word: str) -> str:
    """A folder outside the checkout is named without its place on this machine."""
    if not os.path.isabs(word):
        return word
    return os.path.relpath(word, ROOT) if Path(word).is_relative_to(ROOT) else "FOLDER"


def _hardware() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor = named[1] if named else processor
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, no accelerator"
