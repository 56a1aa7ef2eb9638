"""A recording is a folder with a file for each rank, in JSON Lines.

The first line is a `Header`, and each of the next an `Update`. `END` follows the last step that was
asked for, and each extra step. A change to these, or to how `fingerprint` hashes, needs a new
`VERSION`. The fields with a default are what version 1 lacks, or what may be empty.
"""

import base64
import json
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "mcore-gradfix recording", 2
END = {"end": True}
BUCKETS, SAMPLE_BUCKETS = 64, 128
FREQUENCIES = (1, 2, 3)
MAX_AXES = 8
UNIT_ROUNDOFF = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-4}
DTYPES = tuple(UNIT_ROUNDOFF)
"""From the finest to the coarsest."""
UNNAMED = "its forward pass draws random numbers"
"""Stands in `Header.randomness` where no setting was found."""
NOISE_FLOOR = "noise-floor"
"""The folder in a recording that has the disturbed run's."""
WAKING_STEPS = 3
"""Up to this step of a job, extra steps record the tensors that have had no gradient, or all if no
weight has moved. Warm-up may start at a rate of zero, and `lora_A` has to wait for `lora_B`."""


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
    values: Sequence[float]
    """The gradient's norm and buckets, then its spectrum if the weights are constant. Empty for a
    frozen parameter."""
    change: Sequence[float] = ()
    """The same, of what the update added to those weights. Empty if the rank cannot tell."""
    rounding: float = 0.0
    """The norm of the most that storing those weights can round them by."""
    clipped_by: float | None = None
    """The factor that clipping put on the gradient, if that is known."""
    is_shard: bool | None = None
    """Whether the framework says so."""

    @property
    def is_of_version_1(self) -> bool:
        return self.is_shard is None


_PACKED = ("values", "change")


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
    earlier_steps: int = 0
    """Those that this job took before the first that it recorded."""
    randomness: list[str] = field(default_factory=list)
    """What makes its forward pass random, such as "hidden_dropout=0.1"."""
    balancing: list[str] = field(default_factory=list)
    """Settings by which a token's gradient depends on the rest of its micro-batch."""
    is_on_cpu: bool = False
    """Whether it ran under `--cpu`."""
    disturbed_in: str | None = None
    """In a run for the noise floor, the dtype by whose rounding it was disturbed."""


@dataclass(frozen=True)
class Update:
    """One optimizer's share of a step."""

    step: int
    """Counted from 1, among those recorded."""
    grad_norm: float | None = None
    """As the job computed it, before clipping."""
    dtype: str = DTYPES[0]
    samples: Mapping[str, list[int]] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Parameters, each with the reason."""
    number: int | None = None
    """The trainer's own for this step."""
    passes: int = 0
    """The forward passes whose inputs are in `samples`."""


def rank_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rank-*.jsonl"))


def create(folder: Path, header: Header) -> Path:
    """Raises `FileExistsError` rather than overwrite anything."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank-{header.rank:05}.jsonl"
    _write(path, "x", {"format": FORMAT, "version": VERSION, **asdict(header)})
    return path


def append(path: Path, update: Update) -> None:
    parts = [
        [_packed(each) if name in _PACKED else each for name, each in part._asdict().items()]
        for part in update.parts
    ]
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
