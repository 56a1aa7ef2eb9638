"""Hold trajectories to one rank's, and resumed ones to those that never stopped."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compare.difference import TOLERANCE, Difference
from ...compare.rows import Measure
from ..results import BY_DESIGN
from .trajectory import Tensors, Trajectory

RESUMED_STEP, LOADED = "update after a resume", "weights as loaded"
_SHARE_THAT_ROUNDS_OTHERWISE = 0.01
_ROUNDING_THAT_HIDES = 0.2


class _Pair(NamedTuple):
    name: str
    rank: int
    found: Tensor
    expected: Tensor
    tolerance: float = TOLERANCE


def of_the_updates(
    ranks: Sequence[Trajectory], reference: Trajectory, tolerance: float
) -> dict[str, Measure]:
    """A weight that is not trained has to stay, and counts with the first rule."""
    by_rule: dict[str, list[_Pair]] = defaultdict(list)
    usual = next(iter(reference.rules.values()))
    for rank, found in enumerate(ranks):
        for name, places in found.places.items():
            if len(places):
                at = reference.places[name].argsort()[places]
                expected = [each[name][at] for each in reference.weights]
                own = [each[name].to(expected[0].dtype) for each in found.weights]  # FSDP's masters
                pairs = _changes(name, rank, own, expected, tolerance)
                by_rule[reference.rules.get(name, usual)] += pairs
    flags = ranks[0].by_design
    measures = {
        f"update by {rule}": _worst(pairs, flags.get(rule) and f"{BY_DESIGN} {flags[rule]}")
        for rule, pairs in by_rule.items()
    }
    loaded = [_Pair(n, r, *both) for r, each in enumerate(ranks) for n, both in each.loaded.items()]
    return measures | ({LOADED: _worst(loaded, "not those of the checkpoint")} if loaded else {})


def of_the_resume(
    resumed: Sequence[Trajectory], ranks: Sequence[Trajectory], tolerance: float
) -> dict[str, Measure]:
    rows: dict[str, list[_Pair]] = defaultdict(list)
    for rank, (found, expected) in enumerate(zip(resumed, ranks, strict=True)):
        assert found.state and expected.state
        for what, both in {
            "weights": (found.weights[0], expected.weights[-2]),
            "optimizer's state": (found.state.rest, expected.state.rest),
            "learning rates": (found.state.rates, expected.state.rates),
        }.items():
            rows[f"{what} after a resume"] += _kept(rank, *both)
        for name in expected.places:
            own, other = ([w[name] for w in each.weights[-2:]] for each in (found, expected))
            rows[RESUMED_STEP] += _changes(name, rank, own, other, tolerance)
    lost = "not as in the run that never stopped"
    return {row: _worst(pairs, lost) for row, pairs in rows.items() if pairs}


def moves_visibly(reference: Trajectory) -> bool:
    """Whether most steps are well above the weights' rounding. An unused tower takes none."""

    def rounding_in_steps(name: str) -> list[float]:
        weights = [each[name] for each in reference.weights]
        changes = _changes(name, 0, weights, weights, 0.0)
        return [each.tolerance for each in changes if each.expected.any()]

    of_the_moved = [min(each) for each in map(rounding_in_steps, reference.rules) if each]
    return bool(of_the_moved) and statistics.median(of_the_moved) < _ROUNDING_THAT_HIDES


def failure(why: str) -> Measure:
    return Measure(math.nan, math.nan, TOLERANCE, "the run", 0, 1, True, why)


def _kept(rank: int, found: Tensors, expected: Tensors) -> Iterator[_Pair]:
    for name, each in expected.items():
        is_there = name in found and found[name].shape == each.shape
        yield _Pair(name, rank, found[name] if is_there else torch.zeros_like(each), each)


def _changes(
    name: str, rank: int, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> Iterator[_Pair]:
    """Where an exact weight lies between two of its dtype, two runs may each take another."""
    steps = zip(itertools.pairwise(found), itertools.pairwise(expected), strict=True)
    for step, (own, other) in enumerate(steps, start=1):
        change, wanted = (after.double() - before.double() for before, after in (own, other))
        allowed = tolerance
        if wanted.any():
            spacing = torch.finfo(other[1].dtype).eps * float(other[1].abs().max())
            rounded = 2 + _SHARE_THAT_ROUNDS_OTHERWISE * len(wanted)
            allowed += spacing * math.sqrt(rounded) / float(wanted.norm())
        yield _Pair(
            f"{name} in step {step}" if len(found) > 2 else name, rank, change, wanted, allowed
        )


def _worst(pairs: Iterable[_Pair], diagnosis: str | None) -> Measure:
    def badness(each: tuple[Difference, _Pair]) -> tuple[bool, bool, float]:
        error = each[0].error
        return not error <= each[1].tolerance, math.isnan(error), error

    measured = [(Difference.between(p.found.double(), p.expected.double()), p) for p in pairs]
    worst, pair = max(measured, key=badness)
    wrong, why = sum(badness(each)[0] for each in measured), None
    if wrong:
        is_a_multiple = abs(worst.error - abs(worst.ratio - 1)) <= pair.tolerance
        why = (
            diagnosis or f"a step {'of another size' if is_a_multiple else 'in another direction'}"
        )
    return Measure(worst.ratio, worst.error, pair.tolerance, pair.name, pair.rank, wrong, True, why)
