"""The blocks of `docs/benchmarks/cost.md`, from the saved results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.markdown import source, table, with_range
from benchmarks.results import load

from .pairs import is_sharp, is_within_noise

_STEPS = ("step", "megatron_bridge", "deepspeed", "ulysses")
_MEMORY_TARGET = 1.00  # to two decimals
_SCRIPT_TIME_TARGET = 2
_COMMAND_TIME_TARGET = 4
_CHECK_TIME_TARGET, _CHECK_BYTES_TARGET = 2, 3e9
_GUARD_TIME_TARGET, _GUARD_MEMORY_TARGET = 0.2, 0.01

# By kind and calling function: whether it is itself a missing reduction, and what it is for.
_SHIFT = (True, "`mtp_cp_embedding_grad` sends back the gradient that was lost")
REASONS = {
    ("reduce_scatter_tensor_coalesced SUM", "param_and_grad_buffer.start_grad_sync"): (
        True,
        "`expert_dp_group` reduces the experts over their replicas",
    ),
    ("allgather_into_tensor_coalesced", "param_and_grad_buffer.start_param_sync"): (
        False,
        "One completes the experts' reduce-scatter, and Megatron repeats it",
    ),
    ("allreduce SUM", "_router.summed_over"): (
        True,
        "`moe_aux_loss_tokens` sums the unpadded tokens, in each router",
    ),
    ("allreduce MAX", "zero_uneven_parameters._ranks_differ"): (
        False,
        "`zero_uneven_parameters` sees that the ranks reduced the same parameters",
    ),
    ("allreduce SUM", "_mtp.summed_over"): (
        True,
        "`mtp_loss_tokens` sums the token counts over CP",
    ),
    ("allgather", "mappings._gather_along_first_dim"): (
        False,
        "`mtp_cp_positions` fetches the rotary positions that the other CP rank holds",
    ),
    ("allreduce SUM", "mappings._reduce"): (
        True,
        "`deepstack_tp_sum` sums the gradient of the image's features",
    ),
    ("allgather", "distributed.gather_along_first_dim"): (
        False,
        "`gathered_norm_grad` gathers a norm's output outside its layer",
    ),
    ("reduce_scatter SUM", "distributed.reduce_scatter_along_first_dim"): (
        True,
        "`gathered_norm_grad` returns that output's gradient, which was dropped",
    ),
    ("send", "multi_token_prediction.roll_tensor"): _SHIFT,
    ("recv", "multi_token_prediction.roll_tensor"): _SHIFT,
}


def _figures(name: str) -> Any:
    return load(f"cost/{name}").figures


def _block(header: Sequence[str], rows: Iterable[Sequence[object]], *names: str) -> str:
    sources = (source(load(f"cost/{name}"), f"cost/{name}") for name in names)
    return "\n\n".join((table(header, rows), *sources))


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _steps() -> list[Any]:
    return [row for name in _STEPS for row in _figures(name)]


def _timed() -> list[Any]:
    return [row for row in _steps() if "clock" in row]


def _added_ms(row: Any) -> float:
    return float(1e3 * row["unpatched_seconds"] * (row["clock"]["patched"]["median"] - 1))


def _time_is_met(row: Any) -> bool:
    return all(is_within_noise(row[n]["patched"], row[n]["control"]) for n in ("clock", "cpu"))


def _memory_ratio(row: Any) -> float:
    return float(row["peak_bytes"]["patched"] / row["peak_bytes"]["unpatched"])


def step_time() -> str:
    header = (
        "Job",
        "Layers",
        "Step, added",
        "Pairs",
        "Wall time",
        "Control",
        "CPU time",
        "Control",
    )
    rows = (
        (
            row["job"],
            row["layers"],
            f"{row['unpatched_seconds'] * 1e3:.0f} ms, {_added_ms(row):+.1f}",
            row["rounds"],
            *(with_range(row[n][arm]) for n in ("clock", "cpu") for arm in ("patched", "control")),
            _verdict(_time_is_met(row)) + ("" if is_sharp(row) else ", wide"),
        )
        for row in _timed()
    )
    return _block((*header, "Target"), rows, *_STEPS)


def _work_ratio(row: Any, kind: str) -> float:
    return float(row["work"]["patched"][kind] / row["work"]["unpatched"][kind])


def step_work() -> str:
    rows = (
        (
            row["job"],
            row["layers"],
            *(
                f"{_work_ratio(row, kind):.3f} of {row['work']['unpatched'][kind]:,}"
                for kind in ("calls", "operators")
            ),
            f"{row['work']['patched']['reads'] - row['work']['unpatched']['reads']:+}",
        )
        for row in _steps()
    )
    return table(("Job", "Layers", "Python calls", "Operators", "Host reads added"), rows)


def step_memory() -> str:
    header = ("Job", "Layers", "Unpatched", "Ratio", "Bytes added", "Target")
    rows = (
        (
            row["job"],
            row["layers"],
            f"{peak['unpatched'] / 1e6:.2f} MB",
            f"{_memory_ratio(row):.4f}",
            f"{peak['patched'] - peak['unpatched']:,}",
            _verdict(round(_memory_ratio(row), 2) <= _MEMORY_TARGET),
        )
        for row in _steps()
        for peak in [row["peak_bytes"]]
    )
    return table(header, rows)


def extra_calls(counted: Sequence[Any]) -> list[Any]:
    """The kinds that a step gains. An average that takes the place of a sum is none."""

    def place(each: Any) -> tuple[str, str]:
        return each["kind"].split()[0], each["caller"]

    gained: Counter[tuple[str, str]] = Counter()
    for each in counted:
        gained[place(each)] += each["calls"][1] - each["calls"][0]
    return [e for e in counted if e["calls"][1] > e["calls"][0] and gained[place(e)] > 0]


def _extra(row: Any) -> Iterator[tuple[Any, bool, str]]:
    """A collective that nobody has explained counts as a miss."""
    for each in extra_calls(row["collectives"]):
        yield each, *REASONS.get((each["kind"], each["caller"]), (False, "Not explained"))


def _totals(row: Any, field: str) -> str:
    sums = (sum(each[field][arm] for each in row["collectives"]) for arm in (0, 1))
    return " → ".join(f"{total:,}" for total in sums)


def collectives() -> str:
    rows = (
        (
            row["job"],
            row["layers"],
            _totals(row, "calls"),
            _totals(row, "bytes"),
            _verdict(all(was_missing for _, was_missing, _ in _extra(row))),
        )
        for row in _steps()
    )
    return table(("Job", "Layers", "Calls", "Bytes", "Target"), rows)


def extra_collectives() -> str:
    rows = (
        (
            row["job"],
            each["kind"],
            *(f"{each[field][1] - each[field][0]:+,}" for field in ("calls", "bytes")),
            "yes" if was_missing else "**no**",
            why,
        )
        for row in _steps()
        if row["layers"] <= 2
        for each, was_missing, why in _extra(row)
    )
    header = ("Job", "Kind", "Calls", "Bytes", "A missing reduction?", "Why")
    return table(header, rows)


def startup() -> str:
    found = _figures("startup")
    rows = (
        (
            f"{order.title()} the frameworks are imported",
            *(with_range(found[kind][order], ".1%") for kind in ("shares", "added")),
        )
        for order in found["shares"]
    )
    header = "`apply()` is called", f"Share, {found['repeats']} runs", "The job starts later by"
    return _block(header, rows, "startup")


def inert_pth() -> str:
    found = _figures("inert_pth")
    row = (
        f"{found['seconds']['median'] * 1e3:.1f} ms",
        found["rounds"],
        *(with_range(found[arm], ".3f") for arm in ("with", "least", "control")),
        _verdict(is_within_noise(found["with"], found["control"])),
    )
    header = ("Start without it", "Pairs", "With it", "With `import os` alone", "Control", "Target")
    return _block(header, [row], "inert_pth")


def model_setup() -> str:
    found = _figures("model_setup")
    rows = (
        (
            found["job"],
            row["layers"],
            row["tensors"],
            f"{row['seconds']['median'] * 1e3:.0f} ms",
            with_range(row["share"], ".1%"),
        )
        for row in found["rows"]
    )
    header = ("Job", "Layers", "Tensors", "Our time", f"Share, {found['repeats']} runs")
    return _block(header, rows, "model_setup")


def check() -> str:
    found = _figures("check_cost")
    rows = (
        (
            row["config"],
            with_range(row["over_import"]),
            f"{row['seconds']['median']:.0f} s",
            f"{row['peak_bytes'] / 1e9:.2f} GB",
            _verdict(
                row["over_import"]["median"] <= _CHECK_TIME_TARGET
                and row["peak_bytes"] <= _CHECK_BYTES_TARGET
            ),
        )
        for row in found["rows"]
    )
    memory = f"Memory (the import: {found['import_bytes'] / 1e9:.2f} GB)"
    header = ("Config", f"Over the import, {found['repeats']} runs", "Time", memory, "Target")
    return _block(header, rows, "check_cost")


def script() -> str:
    return command("script_cost", _SCRIPT_TIME_TARGET)


def command(name: str = "command_cost", target: float = _COMMAND_TIME_TARGET) -> str:
    found = _figures(name)
    rows = (
        (
            row["job"],
            with_range(row["over_import"]),
            f"{row['seconds']['median']:.0f} s",
            _verdict(row["over_import"]["median"] <= target),
        )
        for row in found["rows"]
    )
    header = ("Job", f"Over the import, {found['repeats']} runs", "Time", "Target")
    return _block(header, rows, name)


def _guarded_step(row: Any) -> float:
    return float(max(row[step]["median"] for step in ("first", "later")))


def guard() -> str:
    found = _figures("guard")
    rows = (
        (
            row["layout"] + (", distributed optimizer" if row["distributed_optimizer"] else ""),
            row["tensors"],
            f"{row['hash_seconds']:.2f} s",
            with_range(row["first"]),
            with_range(row["later"]),
            f"{row['idle']['median']:.4f}",
            f"{row['memory']:.2%}",
            _verdict(
                _guarded_step(row) <= _GUARD_TIME_TARGET and row["memory"] <= _GUARD_MEMORY_TARGET
            ),
        )
        for row in found["rows"]
    )
    steps = (f"First step, {found['repeats']} runs", "Later guarded step", "Any other step")
    return _block(("Layout", "Tensors", "Hash check", *steps, "Memory", "Target"), rows, "guard")


def selftest() -> str:
    found = _figures("selftest")
    row = (", ".join(found["suites"]), sum(found["verdicts"].values()), f"{found['seconds']:.0f} s")
    return _block(("Suites", "Cases", "Time"), [row], "selftest")


def _from_to(values: Iterable[float], style: str = ".2f") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{each:{style}}" for each in (ordered[0], ordered[-1])))


def headline() -> list[tuple[str, str]]:
    steps, timed = _steps(), _timed()
    times = _from_to(row["clock"]["patched"]["median"] for row in timed)
    shares = (share["median"] for share in _figures("startup")["shares"].values())
    checks = (row["over_import"]["median"] for row in _figures("check_cost")["rows"])
    return [
        (
            "Step time of tiny models, patched over unpatched",
            f"{times}, which is up to {max(map(_added_ms, timed)):.0f} ms a step",
        ),
        ("Peak memory, patched over unpatched", _from_to(map(_memory_ratio, steps))),
        ("The time of `apply()`, as a share of importing the frameworks", _from_to(shares, ".1%")),
        (
            "The time of a two-rank `check`, as a multiple of importing them",
            _from_to(checks, ".1f"),
        ),
        (
            "A guarded step, over Megatron's own hash check, at 100M parameters a rank",
            _from_to(map(_guarded_step, _figures("guard")["rows"])),
        ),
    ]
