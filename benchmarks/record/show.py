"""The blocks of `docs/benchmarks/record.md`, from the saved results."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..markdown import source, table, with_range
from ..results import load

_TIME_TARGET, _MEMORY_TARGET, _FILE_TARGET = 1, 64e6, 2000
_LINEAR = 1.5  # a rank's share of the time may grow by this much, for noise and the caches
_TOOLS = {
    "record": "`record`",
    "msprobe": "msprobe: norm, min, max and mean",
    "msprobe-norm": "msprobe: the norm alone",
    "save_grads": "`save_grads`",
}
_JOBS = {
    "ddp": "DDP",
    "by hand": "An all-reduce in the script",
    "fsdp": "FSDP2",
    "tp": "TP",
    "sp": "TP with SP",
}
_FAULTS = {
    None: "None",
    "factor": "One layer's gradients times 1.1",
    "reduction": "Three gradients are never reduced",
    "backward": "GELU has ReLU's backward function",
    "shard": "One rank doubles its shard",
    "micro-batch": "The first micro-batch is lost",
}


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


def ranks() -> str:
    found = _figures("ranks")
    counts = [*found["rows"][0]["seconds"]]

    def line(row: Any) -> list[str]:
        seconds = [row["seconds"][count]["median"] for count in counts]
        growth = seconds[-1] / int(counts[-1]) / (seconds[0] / int(counts[0]))
        times = (f"{each:.2f} s" for each in seconds)
        return [row["case"], *times, f"{growth:.2f}", _verdict(growth <= _LINEAR)]

    case = f"{found['tensors']} tensors a rank, median of {found['repeats']}"
    growth = f"Time a rank, {counts[-1]} over {counts[0]}"
    header = (case, *(f"{count} ranks" for count in counts), growth, "Target")
    return _block(header, map(line, found["rows"]), "ranks")


def peers_cost() -> str:
    found = _figures("peers_cost")
    rows = (
        (
            _millions(row),
            _TOOLS[tool],
            with_range(each["time"]),
            _size(each["peak_bytes"]),
            _size(each["file_bytes"]),
        )
        for row in found["rows"]
        for tool, each in row["tools"].items()
    )
    time = f"Time over the hash check, {found['repeats']} runs"
    return _block(
        ("Parameters", "Tool", time, "Peak memory", "Written, mean of the ranks"),
        rows,
        "peers_cost",
    )


def faults() -> str:
    by_case: dict[tuple[Any, str], list[Any]] = {}
    for row in _figures("faults"):
        by_case.setdefault((row["fault"], row["parallel"]), []).append(row)

    def mark(row: Any, tool: str) -> str:
        count = len(row["wrong"][tool])
        if row["fault"]:
            return f"found ({count})" if count else "**missed**"
        return f"**alarm** ({count})" if count else "quiet"

    tools = {"record": "`diff`", "msprobe": "msprobe", "save_grads": "`save_grads`"}
    lines = (
        (
            _FAULTS[fault],
            _JOBS[parallel],
            *(" / ".join(mark(row, tool) for row in rows) for tool in tools),
        )
        for (fault, parallel), rows in by_case.items()
    )
    return _block(("Fault", "Job", *(f"{t}, fp32 / bf16" for t in tools.values())), lines, "faults")
