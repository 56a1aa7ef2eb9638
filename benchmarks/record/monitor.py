"""msprobe's `TrainerMon`, and our comparison of what it logs: it has none for two layouts.

`GradientMonitor` is not run, since only older releases have it.
"""

import csv
import importlib
import json
import math
import os
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from mcore_gradfix.diff.tolerance import Tolerance

STACK, PACKAGE, MODULE = "msprobe-26.2.0", "mindstudio-probe", "msprobe.pytorch"
STATISTICS = ("norm", "min", "max", "mean")

Row = dict[str, float]


def attach(folder: Path, model: Any, optimizer: Any, ops: tuple[str, ...], **options: Any) -> Any:
    """For one step. With its default of six decimals, small gradients would have few digits."""
    folder.mkdir(parents=True, exist_ok=True)
    config = folder.parent / f"{folder.name}-{os.getpid()}.json"
    settings = {"wg_distribution": True, "ops": ops, "ndigits": 16, "collect_times": 1}
    config.write_text(json.dumps({"targets": {}, "format": "csv", **settings}))
    os.environ["MONITOR_OUTPUT_DIR"] = str(folder)
    monitor = importlib.import_module(MODULE).TrainerMon(str(config), **options)
    monitor.set_monitor(model, optimizer)
    return monitor


def logged(folder: Path) -> dict[str, list[Row]]:
    """Of each reduced gradient, a row for each rank."""
    found = defaultdict(list)
    for path in folder.glob("*/grad_reduced_*.csv"):
        for row in csv.DictReader(path.read_text().splitlines()):
            figures = {name: float(row[name]) for name in STATISTICS if name in row}
            found[row["name"]].append(figures | {"size": math.prod(json.loads(row["shape"]))})
    return found


def differing(reference: Path, other: Path, allowed: Tolerance) -> list[str]:
    return apart({name: row for name, (row,) in logged(reference).items()}, logged(other), allowed)


def apart(ours: dict[str, Row], theirs: dict[str, list[Row]], allowed: Tolerance) -> list[str]:
    """Shards are put together, and each replica is held against the one rank."""
    if not ours or ours.keys() != theirs.keys():
        raise RuntimeError("msprobe logged other tensors on the layout than on one rank")
    typical = statistics.median(_rms(row) for row in ours.values())

    def is_off(found: Row, wanted: Row) -> bool:
        floor, extreme = allowed.noise * typical, max(wanted["max"], -wanted["min"])
        return (
            not math.isfinite(found["norm"])
            or abs(_rms(found) - _rms(wanted)) > max(floor, allowed.scale * _rms(wanted))
            or abs(found["mean"] - wanted["mean"]) > max(floor, allowed.scale * _rms(wanted))
            or max(abs(found[end] - wanted[end]) for end in ("min", "max"))
            > max(floor, allowed.error * extreme)
        )

    return [
        name
        for name, rows in theirs.items()
        if any(is_off(each, ours[name]) for each in _whole(rows, ours[name]["size"]))
    ]


def _rms(row: Row) -> float:
    return row["norm"] / math.sqrt(row["size"])


def _whole(rows: list[Row], size: float) -> list[Row]:
    if rows[0]["size"] == size:
        return rows
    copies = sum(row["size"] for row in rows) / size  # of each shard, as under DP
    joined = {
        "size": size,
        "norm": math.hypot(*(row["norm"] for row in rows)) / math.sqrt(copies),
        "mean": sum(row["mean"] * row["size"] for row in rows) / size / copies,
        "min": min(row["min"] for row in rows),
        "max": max(row["max"] for row in rows),
    }
    return [joined]
