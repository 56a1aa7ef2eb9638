"""The blocks of `docs/benchmarks.md`, from the saved results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchmarks.markdown import source, table, with_range
from benchmarks.results import load

_FRAMEWORKS = ("megatron", "deepspeed", "trainer")
_TIME_TARGET, _CALLS_TARGET = 0.01, 0.03
_COMMAND_TIME_TARGET, _CHECK_TIME_TARGET, _CHECK_BYTES_TARGET = 3, 2, 3e9
_GUARD_TIME_TARGET, _GUARD_MEMORY_TARGET = 0.2, 0.01

# What an added collective is for, by its kind and the function that calls it.
_SHIFT = "`mtp_cp_embedding_grad` sends back the gradient that was lost"
_EXPERTS = "`expert_dp_group` reduces the experts over their replicas"
REASONS = {
    ("reduce_scatter_tensor_coalesced SUM", "param_and_grad_buffer.start_grad_sync"): _EXPERTS,
    ("allgather_into_tensor_coalesced", "param_and_grad_buffer.start_param_sync"): _EXPERTS,
    ("allreduce SUM", "_router.summed_over"): "`moe_z_loss_tokens` sums each router's tokens",
    ("allreduce SUM", "_mtp.summed_over"): "`mtp_loss_tokens` sums the tokens over CP",
    ("allreduce SUM", "mappings._reduce"): "`deepstack_tp_sum` sums the features' gradient",
    ("allreduce MAX", "zero_uneven_parameters._ranks_differ"): (
        "`zero_uneven_parameters` sees that the ranks reduced the same parameters"
    ),
    ("allgather", "mappings._gather_along_first_dim"): (
        "`mtp_cp_positions` fetches the other CP rank's rotary positions"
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


def _names(size: str) -> list[str]:
    return [f"{framework}_{size}" for framework in _FRAMEWORKS]


def _steps(size: str) -> list[Any]:
    return [row for name in _names(size) for row in _figures(name)]


def _memory_ratio(row: Any) -> float:
    return float(row["peak_bytes"]["patched"] / row["peak_bytes"]["unpatched"])


def _calls_ratio(row: Any) -> float:
    return float(row["work"]["patched"]["calls"] / row["work"]["unpatched"]["calls"])


def real_steps() -> str:
    rows = (
        (
            row["job"],
            f"{row['unpatched_seconds']:.1f} s, {row['rounds']} rounds",
            *(with_range(row["cpu"][arm], ".3f") for arm in ("patched", "control")),
            f"{_memory_ratio(row):.3f}",
            _verdict(abs(row["cpu"]["patched"]["median"] - 1) <= _TIME_TARGET),
        )
        for row in _steps("real")
    )
    header = ("Job", "Unpatched step", "CPU time", "Control", "Peak memory", "Target")
    return _block(header, rows, *_names("real"))


def tiny_steps() -> str:
    rows = (
        (
            row["job"],
            f"{_calls_ratio(row):.3f}",
            _verdict(_calls_ratio(row) - 1 < _CALLS_TARGET),
            with_range(row["cpu"]["patched"]),
            _totals(row, "calls"),
            "; ".join(dict.fromkeys(_reasons(row))),
        )
        for row in _steps("tiny")
    )
    header = ("Job", "Python calls", "Target", "CPU time", "Collectives", "Why there are more")
    return _block(header, rows, *_names("tiny"))


def extra_calls(counted: Sequence[Any]) -> list[Any]:
    """The kinds that a step gains. An average that takes the place of a sum is none."""

    def place(each: Any) -> tuple[str, str]:
        return each["kind"].split()[0], each["caller"]

    gained: Counter[tuple[str, str]] = Counter()
    for each in counted:
        gained[place(each)] += each["calls"][1] - each["calls"][0]
    return [e for e in counted if e["calls"][1] > e["calls"][0] and gained[place(e)] > 0]


def _reasons(row: Any) -> Iterator[str]:
    for each in extra_calls(row["collectives"]):
        yield REASONS.get((each["kind"], each["caller"]), "**Not explained**")


def _totals(row: Any, field: str) -> str:
    sums = (sum(each[field][arm] for each in row["collectives"]) for arm in (0, 1))
    return " → ".join(f"{total:,}" for total in sums)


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


def commands() -> str:
    names = ("command_cost", "script_cost")
    rows = (
        (
            row["job"],
            with_range(row["over_import"]),
            f"{row['seconds']['median']:.0f} s",
            _verdict(row["over_import"]["median"] <= _COMMAND_TIME_TARGET),
        )
        for name in names
        for row in _figures(name)["rows"]
    )
    return _block(("Job", "Over the import", "Time", "Target"), rows, *names)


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
    real = _steps("real")
    checks = (*_figures("command_cost")["rows"], *_figures("script_cost")["rows"])
    return [
        (
            "Step time, patched over unpatched, with 12 layers that are 1,024 wide",
            _from_to((row["cpu"]["patched"]["median"] for row in real), ".3f"),
        ),
        ("Peak memory, in the same jobs", _from_to(map(_memory_ratio, real))),
        (
            "The time of `check` on a Megatron command, as a multiple of importing the frameworks",
            _from_to((row["over_import"]["median"] for row in checks), ".1f"),
        ),
    ]
