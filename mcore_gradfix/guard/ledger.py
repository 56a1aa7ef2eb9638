"""What has been said about one model, merged into findings. All its ranks keep the same."""

from collections.abc import Iterable

from .causes import Note
from .report import Finding, Unjudged


class Ledger:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.findings: list[Finding] = []
        self._said: set[tuple[object, ...]] = set()
        self._open: dict[str, list[Note]] = {}

    def record(self, phase: str, notes: Iterable[Note], step: int) -> tuple[Finding, ...]:
        """Returns the new findings. What is unjudged replaces what `phase` left last time."""
        notes = list(notes)
        self._open[phase] = [note for note in notes if note.wording.verdict is None]
        faults = [note for note in notes if note.wording.verdict and note.subject not in self._said]
        self._said.update(note.subject for note in faults)
        new = tuple(_finding(alike, step) for alike in _grouped(faults))
        self.findings += new
        return new

    def is_open(self, phase: str) -> bool:
        return bool(self._open.get(phase, True))

    @property
    def may_learn_more(self) -> bool:
        return any(note.wording.may_pass for notes in self._open.values() for note in notes)

    def unjudged(self) -> list[Unjudged]:
        return [
            Unjudged(first.wording.text.format(detail=first.detail), _names(alike), first.stage)
            for alike in _grouped(note for notes in self._open.values() for note in notes)
            for first in alike[:1]
        ]


def _grouped(notes: Iterable[Note]) -> list[list[Note]]:
    groups: dict[tuple[str, int, str], list[Note]] = {}
    for note in notes:
        groups.setdefault((note.cause, note.stage or 0, note.detail), []).append(note)
    return [groups[key] for key in sorted(groups)]


def _names(notes: list[Note]) -> tuple[str, ...]:
    return tuple(sorted({note.name for note in notes if note.name}))


def _finding(notes: list[Note], step: int) -> Finding:
    first = notes[0]
    verdict, text, remedy, _ = first.wording
    assert verdict is not None
    least, most = (f"{pick(note.measure for note in notes):.0%}" for pick in (min, max))
    spread = most if least == most else f"{least} to {most}"
    return Finding(
        verdict=verdict,
        parameters=_names(notes),
        evidence=text.format(detail=first.detail, spread=spread),
        remedy=remedy.format(patterns=_Patterns({note.pattern for note in notes})),
        step=step,
        stage=first.stage,
    )


class _Patterns(set[str]):
    def __format__(self, policy: str) -> str:
        """`{patterns:sum}` is the argument of `sync` that sums them."""
        return repr(dict.fromkeys(sorted(self), policy))
