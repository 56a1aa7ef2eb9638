"""Pair the steps of two recordings, and measure each beside its noise floor."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..compare.errors import CannotJudge
from ..record.file import DTYPES, NOISE_FLOOR
from . import gaps, matching
from .gaps import Gap, Unmeasured
from .reading import RecordedStep, Recording, read
from .tensors import Tensor
from .tolerance import MOST, TOLERANCES


@dataclass(frozen=True)
class MeasuredStep:
    a: RecordedStep
    b: RecordedStep
    gaps: Mapping[str, Gap | Unmeasured]
    is_extra: bool
    """Such a step has only the tensors that had no gradient or no update before it."""
    padded: list[str]
    is_sharded: Sequence[bool]
    """Whether each run cuts any tensor up."""
    floor: Mapping[str, float] = field(default_factory=dict)
    """Each gradient's error in the disturbed run."""
    floor_of_updates: Mapping[str, float] = field(default_factory=dict)
    mere_rounding: frozenset[str] = frozenset()
    """Gradients that the disturbed run shows to be zero but for that. They have no floor."""


def measured(a: Recording, b: Recording, count: int) -> Iterator[MeasuredStep]:
    """The first `count` steps, and then the extra ones."""
    waiting: set[str] = set()
    ever_zero: set[str] | None = None
    is_dormant, has_moved = False, False
    for number, (ours, theirs) in enumerate(zip(a.steps, b.steps, strict=False)):
        if is_extra := number >= count:
            if not waiting:
                return
            ours, theirs = (_only(step, waiting) for step in (ours, theirs))
        pairs = matching.pairs(ours, theirs, is_partial=is_extra)
        found = gaps.measure(pairs)
        figures = [each for each in found.values() if isinstance(each, Gap)]
        zero = {name for name, each in found.items() if each == Unmeasured(name, gaps.ZERO)}
        ever_zero = zero if ever_zero is None else ever_zero & zero
        # Without a dormant weight, what has had no gradient is idle, as an expert can be.
        is_dormant |= any(gap.is_dormant for gap in figures)
        has_moved |= any(any(gap.update_norms) or not gap.update for gap in figures)
        awaited = {*(ever_zero if is_dormant else ()), *(() if has_moved else found)}
        waiting = {name for x, y in pairs if x.name in awaited for name in (*x.names, *y.names)}
        if is_extra:  # a rank may have stopped recording its share
            found = {
                name: each
                for name, each in found.items()
                if each != Unmeasured(name, gaps.GAP) and name not in zero
            }
        padded = [x.name for x, y in pairs if matching.is_padded(x, y)]
        is_sharded = [_has_shards([pair[side] for pair in pairs]) for side in (0, 1)]
        yield MeasuredStep(ours, theirs, found, is_extra, padded, is_sharded)


def _only(step: RecordedStep, names: set[str]) -> RecordedStep:
    return dataclasses.replace(step, parts={n: p for n, p in step.parts.items() if n in names})


def _has_shards(tensors: Sequence[Tensor]) -> bool:
    """Shards of a constant look like replicas, so it takes the other tensors to tell."""
    parts = [[part for each in tensor.parts for _, part in each] for tensor in tensors]
    has_evidence = any(
        not (each.is_trained and each.copies and each.is_constant) for each in tensors
    )
    is_said = any(part.is_shard for each in parts for part in each)
    return is_said or not has_evidence or any(len({p.digest for p in each}) > 1 for each in parts)


def noise_floor_of(run: Recording) -> Recording | None:
    folder = os.path.join(run.name, NOISE_FLOOR)
    if not os.path.isdir(folder) or not os.listdir(folder):
        return None
    try:
        floor = read(folder)
        if not any(header.disturbed_in in DTYPES for header in floor.headers):
            raise CannotJudge("no layer's output could be disturbed")
        first = run.steps[0], floor.steps[0]
        if run.headers[0].earlier_steps != floor.headers[0].earlier_steps:
            raise CannotJudge("it starts at another step")
        matching.pairs(*first)
        if any(matching.other_inputs(*first)):
            raise CannotJudge("it saw other samples")
    except CannotJudge as error:
        raise CannotJudge(
            f"the noise floor of {run.name} is of no use, so delete it: {error}"
        ) from error
    return floor


def with_floor(
    steps: Sequence[MeasuredStep], side: int, run: Recording, floor: Recording, dtype: str
) -> list[MeasuredStep]:
    """A floor that is finer than `dtype` says nothing. Of two, each tensor gets the higher."""
    disturbed_in = (
        header.disturbed_in for header in floor.headers if header.disturbed_in in DTYPES
    )
    if max(map(DTYPES.index, disturbed_in)) < DTYPES.index(dtype):
        return [*steps]
    count = min(run.asked, floor.asked, sum(not step.is_extra for step in steps))
    found = [*steps]
    for number, noise in zip(range(len(steps)), measured(run, floor, count), strict=False):
        step, errors, turns = steps[number], {}, {}
        if noise.is_extra and not step.is_extra:
            break
        zero, mere_rounding = _zero_but_for_rounding(noise, dtype), {*step.mere_rounding}
        for gap in (each for each in step.gaps.values() if isinstance(each, Gap)):
            own = noise.gaps.get(name := (gap.x, gap.y)[side].name)
            if name in zero:
                mere_rounding.add(gap.name)
            elif isinstance(own, Gap) and own.has_figures:
                errors[gap.name] = max(own.distance.error, step.floor.get(gap.name, 0.0))
                turn = own.update.turn if own.update else 0.0
                turns[gap.name] = max(turn, step.floor_of_updates.get(gap.name, 0.0))
        if errors:
            found[number] = dataclasses.replace(
                step, floor=errors, floor_of_updates=turns, mere_rounding=frozenset(mere_rounding)
            )
    return found


def _zero_but_for_rounding(noise: MeasuredStep, dtype: str) -> set[str]:
    found = [each for each in noise.gaps.values() if isinstance(each, Gap)]
    least = TOLERANCES[dtype].noise * gaps.typical_size(found)
    return {gap.name for gap in found if gap.distance.turn > MOST and gap.largest_size < least}
