"""Fold layers and experts into one row, and name the patches that mend it."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

FORWARD_DIFFERS = "forward differs"


@dataclass(frozen=True)
class Measure:
    """One row in one run, where it is furthest from the reference."""

    ratio: float
    """The norm over the reference's norm."""
    error: float
    """The norm of the difference over the reference's norm."""
    tolerance: float
    tensor: str
    rank: int
    wrong_tensors: int
    replicas_agree: bool
    diagnosis: str | None
    """What is wrong, in words, or `None` if nothing is."""

    @property
    def ok(self) -> bool:
        return self.diagnosis is None


@dataclass(frozen=True)
class Fix:
    patch: str
    diagnosis: str
    """What is wrong when only this patch is left out."""


@dataclass(frozen=True)
class Row:
    """The loss, the gradient norm, or one parameter in all layers and experts."""

    name: str
    tensors: int
    unpatched: Measure | None
    """`None` if that run crashed."""
    patched: Measure | None
    fixes: tuple[Fix, ...] = ()


Measures = Mapping[str, Measure]

_WRAPPERS = re.compile(r"^(base_model\.model\.)?(language_model\.)?(decoder\.)?|\.default(?=\.)")
_NUMBERS = re.compile(r"(?<=\.)\d+(?=\.)|(?<=\.weight)\d+$|(?<=\.bias)\d+$")


@functools.lru_cache(maxsize=2**16)
def folded(name: str) -> str:
    return _NUMBERS.sub("*", _WRAPPERS.sub("", name))


def fold(
    unpatched: Measures | None, patched: Measures | None, without: Mapping[str, Measures]
) -> dict[str, Row]:
    """`without` has, for each patch, a run with all the others."""
    members = defaultdict(list)
    for name in {**(patched or {}), **(unpatched or {})}:
        members[folded(name)].append(name)
    return {
        row: Row(
            row,
            len(names),
            _worst(unpatched, names),
            _worst(patched, names),
            _fixes(patched or {}, without, names),
        )
        for row, names in members.items()
    }


def _worst(run: Measures | None, names: Sequence[str]) -> Measure | None:
    found = [run[name] for name in names if run and name in run]
    return worst_of(found) if found else None


def worst_of(found: Sequence[Measure]) -> Measure:
    worst = max(found, key=lambda each: (not each.ok, math.isnan(each.error), each.error))
    return dataclasses.replace(
        worst,
        wrong_tensors=sum(each.wrong_tensors for each in found),
        replicas_agree=all(each.replicas_agree for each in found),
    )


def _fixes(patched: Measures, without: Mapping[str, Measures], names: list[str]) -> tuple[Fix, ...]:
    fixes = []
    for patch, run in without.items():
        mended = [n for n in names if n in run and n in patched and _mends(run[n], patched[n])]
        if (before := _worst(run, mended)) and before.diagnosis:
            fixes.append(Fix(patch, before.diagnosis))
    return tuple(fixes)


def _mends(before: Measure, after: Measure) -> bool:
    return not before.ok and (after.ok or before.error > after.error + after.tolerance)
