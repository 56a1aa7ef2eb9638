"""A recording is a folder with a file for each rank, in JSON Lines.

The first line is a `Header`. Each of the next is an `Update`, and the last is `END`. A change to
these, or to how `fingerprint` hashes, needs a new `VERSION` and a reader for the old one.
"""

import base64
import json
import struct
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "mcore-gradfix recording", 1
END = {"end": True}
BUCKETS, SAMPLE_BUCKETS = 64, 128
FREQUENCIES = (1, 2, 3)
MAX_AXES = 8
DTYPES = ("fp32", "tf32", "fp16", "bf16", "fp8")
"""From the finest to the coarsest."""


class Part(NamedTuple):
    """The fingerprint of one parameter on one rank."""

    name: str
    size: int
    """The number of weights that the rank holds."""
    digest: int
    """The sum of their hashes."""
    start: int
    stop: int
    """The rank has the gradient of the weights from `start` to `stop`."""
    addends: int
    """How many ranks' gradients the optimizer adds up."""
    values: "array[float]"
    """The gradient's norm and buckets, then its spectrum if the weights are constant. Empty for a
    frozen parameter."""


@dataclass(frozen=True)
class Header:
    rank: int
    world_size: int
    steps: int
    """As many as were asked for."""
    framework: str
    axes: Mapping[str, tuple[int, int]]
    """The size of each, and this rank's place on it."""
    modes: list[str]
    versions: Mapping[str, str]
    patches: list[str]
    """Those in force."""
    acted: list[str]
    """Those of them that changed something on this rank."""
    missing: list[str]
    """Patches that are not in force, although the code that they mend is imported."""
    warnings: list[str]


@dataclass(frozen=True)
class Update:
    """One optimizer's share of a step."""

    step: int
    grad_norm: float | None = None
    """As the job computed it, before clipping."""
    dtype: str = DTYPES[0]
    samples: Mapping[str, list[int]] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Parameters, each with the reason."""


def rank_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank-*.jsonl"))


def create(folder: Path, header: Header) -> Path:
    """Raises `FileExistsError` rather than overwrite anything."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank-{header.rank:05}.jsonl"
    _write(path, "x", {"format": FORMAT, "version": VERSION, **asdict(header)})
    return path


def append(path: Path, update: Update) -> None:
    parts = [(*part[:-1], _packed(part.values)) for part in update.parts]
    _write(path, "a", {**vars(update), "parts": parts})


def finish(path: Path) -> None:
    _write(path, "a", END)


def _write(path: Path, mode: str, line: Mapping[str, Any]) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(json.dumps(line, separators=(",", ":")) + "\n")


def _packed(values: Iterable[float]) -> str:
    numbers = [*values]
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def unpacked(text: str) -> "array[float]":
    data = base64.b64decode(text, validate=True)
    count = len(data) // 4
    return array("f", struct.unpack(f"<{count}f", data[: 4 * count]))
