"""The observations about one model, merged into findings. All its ranks keep the same."""

from collections.abc import Iterable
from itertools import chain

from .diagnoses import Diagnosis, Observation
from .report import Finding, Unjudged

FIRST_STEPS = 3  # warm-up may start at a rate of zero, so `lora_A` has a gradient on the third


class FindingLog:
    def __init__(self, remedy: str = "") -> None:
        self._remedy = remedy
        """The framework's own."""
        self.steps: list[int] = []
        self.reported: list[Finding] = []
        self._subjects: set[tuple[object, ...]] = set()
        self._unjudged: dict[str, list[Observation]] = {}

    def record(self, phase: str, observed: list[Observation], step: int) -> tuple[Finding, ...]:
        """Returns the new findings. What is unjudged replaces what `phase` left last time."""
        self._unjudged[phase] = [each for each in observed if each.message.verdict is None]
        faults = [o for o in observed if o.message.verdict and o.subject not in self._subjects]
        self._subjects.update(each.subject for each in faults)
        new = tuple(_finding(alike, step, self._remedy) for alike in _grouped(faults))
        self.reported += new
        return new

    def is_undecided(self, phase: str) -> bool:
        return bool(self._unjudged.get(phase, True))

    @property
    def may_learn_more(self) -> bool:
        return any(each.message.is_transient for each in chain(*self._unjudged.values()))

    def unjudged(self) -> list[Unjudged]:
        return [
            Unjudged(
                first.message.text.format(detail=first.detail),
                _names(alike),
                first.stage,
                is_idle=first.diagnosis == Diagnosis.ZERO.name and len(self.steps) >= FIRST_STEPS,
            )
            for alike in _grouped(chain(*self._unjudged.values()))
            for first in alike[:1]
        ]


def _grouped(observed: Iterable[Observation]) -> list[list[Observation]]:
    groups: dict[tuple[str, int, str], list[Observation]] = {}
    for each in observed:
        groups.setdefault((each.diagnosis, each.stage or 0, each.detail), []).append(each)
    return [groups[key] for key in sorted(groups)]


def _names(observed: list[Observation]) -> tuple[str, ...]:
    return tuple(sorted({each.name for each in observed if each.name}))


def _finding(observed: list[Observation], step: int, of_the_framework: str) -> Finding:
    first = observed[0]
    verdict, text, remedy, _ = first.message
    assert verdict is not None
    least, most = (f"{pick(each.measure for each in observed):.0%}" for pick in (min, max))
    spread = most if least == most else f"{least} to {most}"
    return Finding(
        verdict=verdict,
        parameters=_names(observed),
        evidence=text.format(detail=first.detail, spread=spread),
        remedy=remedy.format(
            patterns=_Patterns({each.pattern for each in observed}),
            of_the_framework=of_the_framework,
        ),
        step=step,
        stage=first.stage,
    )


class _Patterns(set[str]):
    def __format__(self, policy: str) -> str:
        """`{patterns:sum}` is the argument of `sync` that sums them."""
        return repr(dict.fromkeys(sorted(self), policy))
