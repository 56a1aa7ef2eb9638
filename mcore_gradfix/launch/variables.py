"""`apply()`'s arguments, as environment variables."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..patching.options import GUARD_MODES

SWITCH = "MCORE_GRADFIX"
ON_CPU = f"{SWITCH}_CPU"
NAME_LISTS = ("only", "skip", "enable")
FLAGS = ("strict", "average_in_collective")
RECORDING = ("record", "record_steps")
_OFF = "off"
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def variable_for(argument: str) -> str:
    return f"{SWITCH}_{argument.upper()}"


def read_arguments(environment: Mapping[str, str]) -> dict[str, Any]:
    """An empty variable counts as unset. Raises `ValueError` for one that is mistyped."""
    known = {variable_for(argument): argument for argument in ARGUMENTS}
    arguments: dict[str, Any] = {}
    for name, value in environment.items():
        if not name.upper().startswith(SWITCH) or name in (SWITCH, ON_CPU):
            continue
        if name not in known:
            raise ValueError(f"unknown variable {name!r}; the variables are {', '.join(known)}")
        if not value.strip():
            continue
        arguments[known[name]] = _READERS[known[name]](name, value)
    if "guard" in arguments and arguments["guard"] is None:
        arguments.pop("guard_every", None)  # one variable is enough to turn the guard off
    return arguments


def split_names(value: str) -> list[str]:
    return value.replace(",", " ").split()


def _guard_mode(name: str, value: str) -> str | None:
    if (word := value.strip().lower()) not in (*GUARD_MODES, _OFF):
        raise ValueError(f"{name} must be one of {', '.join(GUARD_MODES)}, {_OFF}, not {value!r}")
    return None if word == _OFF else word


def _steps(name: str, value: str) -> int:
    if not value.strip().isdecimal():
        raise ValueError(f"{name} must be a number of steps, not {value!r}")
    return int(value)


def _sync_rules(name: str, value: str) -> dict[str, str]:
    rules: dict[str, str] = {}
    for rule in split_names(value):
        pattern, _, policy = rule.rpartition("=")
        if not pattern:
            raise ValueError(f"{name} must hold rules such as '*.norm.weight=sum', not {rule!r}")
        rules.pop(pattern, None)  # order matters: the last rule that matches holds
        rules[pattern] = policy.lower()
    return rules


def _truth(name: str, value: str) -> bool:
    if (word := value.strip().lower()) not in _TRUTH:
        raise ValueError(f"{name} must be one of {', '.join(_TRUTH)}, not {value!r}")
    return _TRUTH[word]


_READERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys(NAME_LISTS, lambda _, value: split_names(value)),
    **dict.fromkeys(FLAGS, _truth),
    "guard": _guard_mode,
    "guard_every": _steps,
    "sync": _sync_rules,
    "record": lambda _, value: value,
    "record_steps": _steps,
}
ARGUMENTS = tuple(_READERS)


def is_on_cpu() -> bool:
    return _truth(ON_CPU, os.environ.get(ON_CPU, "").strip() or "0")


def apply_or_exit(if_unset: bool) -> None:
    """Exits on any error: `site` and verl swallow exceptions, and the job would run unpatched."""
    from .. import apply

    try:
        is_on_cpu()  # to refuse a mistyped value
        switch = os.environ.get(SWITCH, "").strip()
        is_recorded = bool(os.environ.get(variable_for("record"), "").strip())
        if _truth(SWITCH, switch) if switch else if_unset or is_recorded:
            apply(**read_arguments(os.environ))
        elif is_recorded:
            arguments = read_arguments(os.environ)
            apply(only=(), **{name: arguments[name] for name in RECORDING if name in arguments})
    except Exception as error:
        print(f"[mcore_gradfix] cannot apply the {SWITCH} variables: {error}", file=sys.stderr)
        sys.stderr.flush()
        raise SystemExit(2) from error
