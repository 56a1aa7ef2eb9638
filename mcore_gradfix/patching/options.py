"""The arguments of `apply()`, checked before anything is changed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

GUARD_MODES = ("warn", "raise")
_SYNC_POLICIES = ("sum", "average", "none")
FLAG_PATCH = "average_in_collective"
_NOT_OPTED_IN = "opt-in, and not named in enable"


class Choosable(Protocol):
    """What the options need to know of a patch."""

    @property
    def opt_in(self) -> bool: ...


@dataclass(frozen=True)
class ApplyOptions:
    off: Mapping[str, str]
    """The patches that stay off, each with the reason."""
    strict: bool = False
    average_in_collective: bool | None = None
    guard: str | None = None
    sync: tuple[tuple[str, str], ...] = ()
    """Patterns of parameter names, each with its policy. The last that matches holds."""
    guard_every: int | None = None

    def runs_hooks(self, name: str) -> bool:
        return self.off.get(name, _NOT_OPTED_IN) == _NOT_OPTED_IN


def parse_options(
    patches: Mapping[str, Choosable],
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    enable: str | Iterable[str] | None = None,
    strict: bool = False,
    average_in_collective: bool | None = None,
    guard: str | None = None,
    sync: Mapping[str, str] | None = None,
    guard_every: int | None = None,
) -> ApplyOptions:
    chosen = _names("only", only, patches)
    skipped = _names("skip", skip, patches)
    asked_for = chosen | _names("enable", enable, patches)
    if both := asked_for & skipped:
        raise ValueError(f"{', '.join(sorted(both))} cannot be both asked for and skipped")
    # Any non-empty string is true, "false" included.
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if not isinstance(average_in_collective, bool | None):
        raise TypeError(
            f"average_in_collective must be True, False or None, not {average_in_collective!r}"
        )

    off = {}
    for name in patches.keys() - asked_for:
        if name in skipped:
            off[name] = "named in skip"
        elif only is not None:
            off[name] = "not named in only"
        elif patches[name].opt_in:
            off[name] = _NOT_OPTED_IN
    if average_in_collective is not None and FLAG_PATCH in off:
        raise ValueError(
            f"average_in_collective={average_in_collective} needs the patch of that name, "
            f"which is off: {off[FLAG_PATCH]}"
        )
    _check_guard(guard, guard_every)
    return ApplyOptions(off, strict, average_in_collective, guard, _sync_rules(sync), guard_every)


def _check_guard(guard: object, every: object) -> None:
    if guard is not None and guard not in GUARD_MODES:
        raise ValueError(f"guard must be 'warn', 'raise' or 'off', not {guard!r}")
    if every is None:
        return
    if not isinstance(every, int) or isinstance(every, bool):
        raise TypeError(f"guard_every must be a number of steps, not {every!r}")
    if every < 1:
        raise ValueError(f"guard_every must be at least 1, not {every}")
    if guard is None:
        raise ValueError("guard_every needs the guard, which is off: set guard to warn or raise")


def _sync_rules(sync: object) -> tuple[tuple[str, str], ...]:
    if sync is None:
        return ()
    if not isinstance(sync, Mapping):
        raise TypeError(f"sync must be a dict such as {{'*.norm.weight': 'sum'}}, not {sync!r}")
    for pattern, policy in sync.items():
        if not isinstance(pattern, str) or not pattern:
            raise TypeError(f"a key of sync must be a pattern of parameter names, not {pattern!r}")
        if policy not in _SYNC_POLICIES:
            raise ValueError(
                f"sync for {pattern!r} must be one of {', '.join(_SYNC_POLICIES)}, not {policy!r}"
            )
    return tuple(sync.items())


def _names(argument: str, value: object, patches: Mapping[str, Choosable]) -> set[str]:
    if value is None:
        return set()
    if not isinstance(value, Iterable):
        raise TypeError(f"{argument} must be a patch name or a list of them, not {value!r}")
    names = [value] if isinstance(value, str) else list(value)
    if unknown := [name for name in names if not isinstance(name, str) or name not in patches]:
        raise ValueError(
            f"unknown patch {', '.join(map(repr, unknown))} in {argument}; "
            f"the patches are {', '.join(sorted(patches))}"
        )
    return set(names)
