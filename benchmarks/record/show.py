"""The blocks of `docs/benchmarks.md`, from the saved results."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..markdown import source, table, with_range
from ..results import load

_TIME_TARGET, _MEMORY_TARGET, _FILE_TARGET = 1, 64e6, 2000


def _figures(name: str) -> Any:
    return load(f"record/{name}").figures


def _block(header: Sequence[str], rows: Iterable[Sequence[object]], name: str) -> str:
    return f"{table(header, rows)}\n\n{source(load(f'record/{name}'), f'record/{name}')}"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _size(count: float) -> str:
    return f"{count / 1e3:.0f} KB" if count < 1e6 else f"{count / 1e6:.1f} MB"


def _millions(row: Any) -> str:
    return f"{row['parameters'] / 1e6:.0f}M"


def time() -> str:
    found = _figures("cost")
    rows = (
        (
            row["job"],
            _millions(row),
            row["tensors"],
            f"{row['hash_seconds']:.2f} s",
            with_range(row["first"]),
            f"{row['later']:.2f}",
            f"{row['afterwards']:.4f}",
            _verdict(row["first"]["median"] <= _TIME_TARGET),
        )
        for row in found["rows"]
    )
    steps = (f"First step, {found['repeats']} runs", "Later recorded step", "After the recording")
    block = _block(("Job", "Parameters", "Tensors", "Hash check", *steps, "Target"), rows, "cost")
    if (done := len(found["rows"])) < found["jobs"]:
        return f"{block}\n\nThis run was stopped after {done} of its {found['jobs']} jobs."
    return block


def space() -> str:
    found = _figures("cost")
    rows = (
        (
            row["job"],
            _millions(row),
            row["tensors"],
            _size(row["copy_bytes"]),
            *map(_size, peaks),
            _size(row["kept_bytes"]),
            f"{each:.0f}",
            _verdict(max(peaks) - row["copy_bytes"] <= _MEMORY_TARGET and each < _FILE_TARGET),
        )
        for row in found["rows"]
        for peaks in [(row["peak_bytes"], row["peak_bytes_with_device_chunks"])]
        for each in [row["file_bytes"] / row["tensors_in_file"]]
    )
    memory = (
        "The copy",
        "Peak",
        "With a device's chunks",
        f"Kept for {found['steps_kept_for']} steps",
    )
    header = ("Job", "Parameters", "Tensors", *memory, "File, bytes a tensor", "Targets")
    return _block(header, rows, "cost")
