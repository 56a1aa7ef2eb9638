"""Pair the tensors of two runs, and refuse runs that began from other weights or other samples.

Layers and experts are numbered from 0 on each rank, and only Megatron's get their global numbers.
Other tensors whose names do not pair up are pooled by name, or paired by their weights.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from fractions import Fraction

from ..compare.errors import CannotJudge
from ..compare.output import listed
from ..compare.rows import folded
from .reading import RecordedStep
from .tensors import Tensor

Pair = tuple[Tensor, Tensor]

_HAS_A_VOCABULARY = re.compile("embed|output|head|wte|vocab")


def pairs(a: RecordedStep, b: RecordedStep, is_partial: bool = False) -> list[Pair]:
    """By name where that works. Names can differ, as when each stage numbers its layers from 0."""
    unreadable = a.unreadable.keys() | b.unreadable.keys()
    ours, theirs = (
        {
            name: Tensor(name, [parts])
            for name, parts in step.parts.items()
            if name not in unreadable
        }
        for step in (a, b)
    )
    found = [
        (ours.pop(name), theirs.pop(name))
        for row, other in _grouped_alike(ours, theirs, lambda each: folded(each.name))
        if {*row} == {*other}
        for name in row
    ]
    other_weights = [x.name for x, y in found if not (x.has_the_weights_of(y) or is_padded(x, y))]
    for key in (_kind, _weights):
        for row, other in _grouped_alike(ours, theirs, key):
            x, y = _as_one(a, row), _as_one(b, other)
            if x.has_the_weights_of(y):
                found.append((x, y))
                for tensors, names in ((ours, row), (theirs, other)):
                    for name in names:
                        del tensors[name]
    if is_partial:  # what does not pair up lacks the ranks that have stopped recording
        return [(x, y) for x, y in found if x.name not in other_weights]
    if other_weights:
        refuse_other_weights(other_weights)
    alone = [[name for name, each in left.items() if each.is_trained] for left in (ours, theirs)]
    if any(alone):
        sides = (
            f"only {side} trains {listed(names)}"
            for side, names in zip("AB", alone, strict=True)
            if names
        )
        raise CannotJudge(
            f"the runs have other models or other starting weights: {'; '.join(sides)}"
        )
    return found


def refuse_other_weights(names: list[str]) -> None:
    raise CannotJudge(
        f"the runs began from other weights, in {listed(names)}. Start both from one checkpoint: "
        "a seed gives each layout other weights, for a new LoRA adapter too"
    )


def is_padded(a: Tensor, b: Tensor) -> bool:
    """Frameworks pad the vocabulary to a multiple of TP, with zeros or with anything."""
    is_resized = a.weights.size != b.weights.size and a.mean_hash != b.mean_hash
    return is_resized and bool(_HAS_A_VOCABULARY.search(a.name))


def _grouped_alike(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], key: Callable[[Tensor], Hashable]
) -> list[tuple[list[str], list[str]]]:
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, tensors in enumerate((ours, theirs)):
        for name, tensor in tensors.items():
            groups[key(tensor)][side].append(name)
    return [group for group in groups.values() if all(group)]


def _kind(tensor: Tensor) -> Hashable:
    return folded(tensor.name), tensor.is_trained


def _weights(tensor: Tensor) -> Hashable:
    return tensor.mean_hash, tensor.is_trained


def _as_one(step: RecordedStep, names: list[str]) -> Tensor:
    rows = [*dict.fromkeys(map(folded, names))]
    name = names[0] if len(names) == 1 else rows[0] if len(rows) == 1 else f"{rows[0]} and others"
    return Tensor(name, [step.parts[each] for each in names])


def compared_inputs(a: RecordedStep, b: RecordedStep) -> list[str]:
    """The kinds of input that both recordings saw."""
    return [kind for kind in a.samples if any(a.samples[kind]) and any(b.samples.get(kind, ()))]


def other_inputs(a: RecordedStep, b: RecordedStep) -> Iterator[str]:
    """The first count is that of zeros, which pad. Tokens may pad with one other value too."""
    for kind in compared_inputs(a, b):
        counts = zip(a.samples[kind][1:], b.samples[kind][1:], strict=True)
        if _out_of_proportion(counts) > (kind != "values"):
            yield kind


def _out_of_proportion(counts: Iterable[tuple[int, int]]) -> int:
    """Replicas and recomputation multiply all the counts alike."""
    seen = [(ours, theirs) for ours, theirs in counts if ours or theirs]
    ratios = Counter(Fraction(ours, theirs) for ours, theirs in seen if ours and theirs)
    return len(seen) - max(ratios.values(), default=0)
