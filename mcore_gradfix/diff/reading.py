"""Open a recording, and refuse one that is not whole."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..compare.errors import CannotJudge
from ..record import file
from ..record.file import Header, Part, Update

_MAX_LINE = 2**28
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_LENGTHS = {0, 1 + file.BUCKETS, 1 + file.BUCKETS + 2 * len(file.FREQUENCIES)}


@dataclass
class RecordedStep:
    """Of all the ranks."""

    parts: dict[str, list[tuple[int, Part]]] = field(default_factory=lambda: defaultdict(list))
    """By name, each with its rank, in the order of the ranks."""
    grad_norms: dict[int, float] = field(default_factory=dict)
    samples: dict[str, list[int]] = field(default_factory=dict)
    dtypes: set[str] = field(default_factory=set)
    unreadable: dict[str, str] = field(default_factory=dict)
    number: int = 0
    """The trainer's own."""
    ranks: set[int] = field(default_factory=set)
    """An extra step has only those that were waiting for a gradient."""
    passes: int = 0

    def add(self, rank: int, update: Update) -> None:
        self.number = self.number or int(update.number or update.step)
        self.ranks.add(rank)
        self.passes += int(update.passes)
        for part in update.parts:
            self.parts[part.name].append((rank, part))
        if update.grad_norm is not None:
            self.grad_norms.setdefault(rank, float(update.grad_norm))
        for kind, counts in update.samples.items():
            so_far = self.samples.get(kind, [0] * file.SAMPLE_BUCKETS)
            self.samples[kind] = [a + int(b) for a, b in zip(so_far, counts, strict=True)]
        self.dtypes.add(file.DTYPES[file.DTYPES.index(update.dtype)])
        self.unreadable.update({str(name): str(why) for name, why in update.unreadable.items()})


@dataclass(frozen=True)
class Recording:
    name: str
    headers: list[Header]
    """By rank."""
    steps: list[RecordedStep]
    """Those that were asked for, as far as the job got, and then the extra ones."""

    @property
    def asked(self) -> int:
        return self.headers[0].steps

    @property
    def dtype(self) -> str:
        return max((each for step in self.steps for each in step.dtypes), key=file.DTYPES.index)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size for axis, (size, _) in self.headers[0].axes.items()}

    @functools.cached_property
    def missing(self) -> list[str]:
        return self.of_any_rank("missing")

    def of_any_rank(self, listing: str) -> list[str]:
        return [
            *dict.fromkeys(each for header in self.headers for each in getattr(header, listing))
        ]


def read(folder: str) -> Recording:
    if not Path(folder).is_dir():
        what = (
            "is a file; name the folder that holds it"
            if Path(folder).exists()
            else "does not exist"
        )
        raise CannotJudge(f"{folder} {what}")
    if not (paths := file.rank_files(Path(folder))):
        raise CannotJudge(
            f"{folder} holds no recording. The job took no optimizer step, ran in a Python without "
            "mcore-gradfix, or logged why it went on unrecorded"
        )
    headers: dict[int, Header] = {}
    steps: dict[int, RecordedStep] = defaultdict(RecordedStep)
    recorded: dict[int, int] = {}
    for path in paths:
        try:
            header, updates = _read_file(path)
            if header.rank in headers:
                raise CannotJudge(f"{folder} has two files of rank {header.rank}: {path.name} too")
            headers[header.rank], recorded[header.rank] = (
                header,
                min(updates[-1].step, header.steps),
            )
            for update in updates:
                steps[update.step].add(header.rank, update)
        except OSError as error:
            raise CannotJudge(f"cannot read {path}: {error.strerror}") from error
        except _DAMAGE as error:
            raise CannotJudge(f"{path} is cut off or damaged: {error!s:.200}") from error
    _require_one_whole_job(folder, headers, recorded)
    return Recording(
        folder, [h for _, h in sorted(headers.items())], [s for _, s in sorted(steps.items())]
    )


def _read_file(path: Path) -> tuple[Header, list[Update]]:
    first, *lines = [*_lines(path)] or [None]
    if first is None:
        raise ValueError("it is empty")
    if first.pop("format", None) != file.FORMAT:
        raise CannotJudge(f"{path} is not a recording of mcore-gradfix")
    if (version := first.pop("version")) not in range(1, file.VERSION + 1):
        raise CannotJudge(
            f"{path} has version {version!r:.20} of the format, and this mcore-gradfix reads "
            f"versions up to {file.VERSION}: upgrade it"
        )
    header = _checked(Header(**first))
    while lines and lines[-1] != file.END:  # an extra step that the job did not live to finish
        lines.pop()
    if not lines:
        raise CannotJudge(
            f"{path} is cut off. The job is still running, was killed before step {header.steps} "
            "ended, or logged why it went on unrecorded"
        )
    written = (line for line in lines if line != file.END)
    updates = [Update(**{**line, "parts": [*map(_part, line["parts"])]}) for line in written]
    numbers = [number for number, _ in itertools.groupby(update.step for update in updates)]
    if not numbers or numbers != [*range(1, len(numbers) + 1)]:
        raise ValueError("a step is missing")
    return header, updates


def _lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as text:
        while line := text.readline(_MAX_LINE):
            if line.strip():
                yield json.loads(line)


def _checked(header: Header) -> Header:
    places = (number for pair in header.axes.values() for number in pair)
    words = (*header.modes, *header.patches, *header.acted, *header.missing, *header.warnings)
    words += (*header.randomness, *header.balancing, header.disturbed_in or "")
    _require(int, (header.rank, header.world_size, header.steps, header.earlier_steps, *places))
    _require(str, (header.framework, *header.versions.values(), *words))
    _require(bool, [header.is_on_cpu])
    if not 0 <= header.rank < header.world_size or {*map(len, header.axes.values())} - {2}:
        raise ValueError("its rank has no place in the job")
    if len(header.axes) > file.MAX_AXES:
        raise ValueError(f"it has more than {file.MAX_AXES} parallel axes")
    return header


def _part(fields: list[Any]) -> Part:
    part = Part(*fields)
    change = file.unpacked(fields[7]) if part.change else ()
    part = part._replace(values=file.unpacked(fields[6]), change=change)
    _require(int, fields[1:6])
    _require(float, (part.rounding, 1.0 if part.clipped_by is None else part.clipped_by))
    is_in_range = 0 <= part.start < part.stop <= part.size < 2**62 and 0 < part.addends < 2**31
    has_lengths = len(part.values) in _LENGTHS and len(part.change) in (0, len(part.values))
    if not (isinstance(part.name, str) and is_in_range and has_lengths):
        raise ValueError(f"the fingerprint of {part.name} is not whole")
    return part


def _require(kind: type, values: Iterable[Any]) -> None:
    if {*map(type, values)} - {kind}:
        raise TypeError(f"a field is not of type {kind.__name__}")


def _require_one_whole_job(folder: str, headers: dict[int, Header], steps: dict[int, int]) -> None:
    if len({(h.world_size, h.steps, h.framework, *h.axes) for h in headers.values()}) > 1:
        raise CannotJudge(f"{folder} mixes the files of different jobs")
    world_size = next(iter(headers.values())).world_size
    if absent := world_size - len(headers):
        first = itertools.islice((r for r in itertools.count() if r not in headers), min(absent, 8))
        raise CannotJudge(
            f"{folder} lacks {absent} of its {world_size} ranks: {', '.join(map(str, first))}"
            f"{', ...' * (absent > 8)}. Copy the files of every node into one folder"
        )
    least = min(steps, key=steps.__getitem__)
    if steps[least] < max(steps.values()):
        raise CannotJudge(
            f"{folder} is cut off: rank {least} has {steps[least]} of {max(steps.values())} steps"
        )
