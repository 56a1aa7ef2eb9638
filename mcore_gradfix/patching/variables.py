"""`apply()`'s arguments, as environment variables."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .options import FLAG_PATCH, GUARD_MODES

SWITCH = "MCORE_GRADFIX"
ON_CPU = f"{SWITCH}_CPU"
NAME_LISTS = ("only", "skip", "enable")
FLAGS = ("strict", "average_in_collective")
RECORDING = ("record", "record_steps", "record_from", "record_noise")
_MODIFIERS = ("skip", "strict", "guard_every", *RECORDING[1:])
"""They say how to do what something else asks for."""
_OFF = "off"
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def variable_for(argument: str) -> str:
    return f"{SWITCH}_{argument.upper()}"


def unknown_variables(environment: Mapping[str, str]) -> str | None:
    """The complaint about one that looks like ours, and may be a slip."""
    known = [SWITCH, ON_CPU, *map(variable_for, ARGUMENTS)]
    for name in environment:
        if name.upper().startswith(SWITCH) and name not in known:
            return f"unknown variable {name!r}; the variables are {', '.join(known)}"
    return None


def read_arguments(environment: Mapping[str, str]) -> dict[str, Any]:
    """An empty variable counts as unset. Raises `ValueError` for one that is mistyped."""
    if complaint := unknown_variables(environment):
        raise ValueError(complaint)
    return _read(environment)


def _read(environment: Mapping[str, str]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for argument, read in _READERS.items():
        if (value := environment.get(name := variable_for(argument), "")).strip():
            arguments[argument] = read(name, value)
    if "guard" in arguments and arguments["guard"] is None:
        arguments.pop("guard_every", None)  # one variable is enough to turn the guard off
    return arguments


def with_variables(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """`apply()`'s arguments, where those that are `None` come from the variables.

    Also what to tell the user, of each variable that an argument keeps from taking effect.
    """
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() & NAME_LISTS:
        if isinstance(given[name], Iterable):
            given[name] = [given[name]] if isinstance(given[name], str) else [*given[name]]
    found = _read(os.environ)
    arguments = found | given

    def named(argument: str) -> list[Any]:
        return given[argument] if isinstance(given.get(argument), list) else []

    opposed = {"skip": named("only") + named("enable")} | dict.fromkeys(
        ("only", "enable"), named("skip")
    )
    for name in found.keys() & {*NAME_LISTS} - given.keys():
        arguments[name] = [each for each in found[name] if each not in opposed[name]]
    chooses_patches = isinstance(given.get("only"), list)
    lacks_flag_patch = FLAG_PATCH in named("skip") or (
        chooses_patches and FLAG_PATCH not in named("only") + named("enable")
    )
    if lacks_flag_patch and FLAG_PATCH not in given:
        arguments.pop(FLAG_PATCH, None)
    if arguments.get("guard") in (None, _OFF):
        arguments["guard"] = None
        if "guard_every" not in given:
            arguments.pop("guard_every", None)
    for name in () if "record" in arguments else {*RECORDING} - given.keys():
        arguments.pop(name, None)

    notices = [
        f"{variable_for(name)} does not hold, because of the arguments of apply()"
        for name, value in found.items()
        if arguments.get(name) != value
        and not (name in NAME_LISTS and name != "only" and _includes(arguments[name], value))
    ]
    if switch() is False and arguments.get("only") != []:
        notices.append(f"{SWITCH}=0 does not hold, because the program calls apply() itself")
    return arguments, [*notices, *filter(None, [unknown_variables(os.environ)])]


def _includes(names: object, others: list[str]) -> bool:
    return isinstance(names, list) and all(each in names for each in others)


def switch() -> bool | None:
    """`None` if it is not set."""
    value = os.environ.get(SWITCH, "").strip()
    return _truth(SWITCH, value) if value else None


def asks_for_patches() -> bool:
    """By the switch, or else by a variable that asks for something to be done."""
    if (is_on := switch()) is not None:
        return is_on
    found = _read(os.environ)
    return any(value is not None for name, value in found.items() if name not in _MODIFIERS)


def set_variables() -> list[str]:
    return [name for name, value in os.environ.items() if name.startswith(SWITCH) and value.strip()]


def forget_variables() -> None:
    """For a process of ours whose `apply()` has to mean just what it says."""
    for name in {*set_variables()} - {ON_CPU}:
        del os.environ[name]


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
    "record_from": _steps,
    "record_noise": _truth,
}
ARGUMENTS = tuple(_READERS)


def is_on_cpu() -> bool:
    return _truth(ON_CPU, os.environ.get(ON_CPU, "").strip() or "0")
