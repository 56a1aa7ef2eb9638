"""`apply()`'s arguments, as environment variables."""

import os
import sys
from collections.abc import Mapping
from typing import Any

SWITCH = "MCORE_GRADFIX"
NAME_LISTS = ("only", "skip", "enable")
FLAGS = ("strict", "average_in_collective")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def variable_for(argument: str) -> str:
    return f"{SWITCH}_{argument.upper()}"


def read_arguments(environment: Mapping[str, str]) -> dict[str, Any]:
    """An empty variable counts as unset. Raises `ValueError` for one that is mistyped."""
    known = {variable_for(argument): argument for argument in (*NAME_LISTS, *FLAGS)}
    arguments: dict[str, Any] = {}
    for name, value in environment.items():
        if not name.upper().startswith(SWITCH) or name == SWITCH:
            continue
        if name not in known:
            raise ValueError(f"unknown variable {name!r}; the variables are {', '.join(known)}")
        if not value.strip():
            continue
        is_flag = known[name] in FLAGS
        arguments[known[name]] = _truth(name, value) if is_flag else value.replace(",", " ").split()
    return arguments


def _truth(name: str, value: str) -> bool:
    if (word := value.strip().lower()) not in _TRUTH:
        raise ValueError(f"{name} must be one of {', '.join(_TRUTH)}, not {value!r}")
    return _TRUTH[word]


def apply_or_exit(if_unset: bool) -> None:
    """Exits on any error: `site` and verl swallow exceptions, and the job would run unpatched."""
    from .. import apply

    try:
        switch = os.environ.get(SWITCH, "").strip()
        if _truth(SWITCH, switch) if switch else if_unset:
            apply(**read_arguments(os.environ))
    except Exception as error:
        print(f"[mcore_gradfix] cannot apply the {SWITCH} variables: {error}", file=sys.stderr)
        sys.stderr.flush()
        raise SystemExit(2) from error
