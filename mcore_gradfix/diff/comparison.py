"""Judge the measured steps in turn, up to the first that differs, and gather a report."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from ..compare.output import listed
from ..compare.rows import Measure, folded, worst_of
from ..patches import discover
from ..patching.declaration import Sign, Symptom
from . import advice, causes, updates
from .gaps import ZERO, Gap
from .judge import BETWEEN, NEGLIGIBLE, ROUTING, GradientJudge, Ruling
from .reading import Recording
from .report import Report
from .results import Bounds, OpenQuestion, RecordedRun, TableRow
from .steps import MeasuredStep
from .tolerance import MOST, TOLERANCES, Floor, MeasuredRounding, Rounding

_DROWNED = "rounding alone moves most gradients by over a quarter"


@functools.cache
def _symptoms() -> dict[str, Symptom]:
    return {patch.name: patch.symptom for patch in discover() if patch.symptom}


class StepwiseComparison:
    def __init__(
        self, runs: Sequence[Recording], dtype: str, steps: Sequence[MeasuredStep]
    ) -> None:
        self._runs, self._least, self._steps = runs, TOLERANCES[dtype], steps
        self._judged, self._has_seen_updates = 0, False
        self._gradients: dict[str, Ruling] = {}
        self._updates: dict[str, Ruling] = {}
        """Of each tensor, the step that says most."""
        self._bounds: dict[str, tuple[float, float]] = {}
        self._shared_bounds = [0.0, 0.0]
        self._norm: Measure | None = None
        self._clipping: Measure | None = None
        self._update_judge = updates.UpdateJudge(self._least)
        self._typical_error = math.inf if runs[0].headers[0].earlier_steps else 0.0
        self._confounders: list[causes.Confounder] = []
        self._idle_at_first = {n for n, gap in steps[0].gaps.items() if not isinstance(gap, Gap)}
        self._is_norm_off_in_both = False

    def judge_next(self) -> bool:
        """Whether a later step can say more. After a difference, the weights differ too."""
        step = self._steps[self._judged]
        self._judged += 1
        verdicts = self._of_gradients(step)
        is_sound = not any(each.diagnosis for each in verdicts)
        of_updates: list[Ruling] = []
        if not (step.is_extra or step.a.unreadable or step.b.unreadable):
            norm = updates.of_norm(step.a, step.b, verdicts, self._least)
            self._norm = _more_telling(self._norm, norm)
            is_sound &= not norm or norm.ok
            if is_sound:
                self._is_norm_off_in_both |= updates.is_norm_off_in_both(
                    self._runs, step, verdicts, self._least
                )
                clipping = updates.of_clipping(verdicts, self._least)
                self._clipping = _more_telling(self._clipping, clipping)
                is_sound &= not clipping or clipping.ok
        if is_sound and not self._confounders:
            alike = len({run.headers[0].framework for run in self._runs}) == 1 or self._age == 1
            self._has_seen_updates = True
            of_updates = self._update_judge.verdicts(verdicts, step.floor_of_updates, alike)
        for kept, found in ((self._gradients, verdicts), (self._updates, of_updates)):
            for each in found:
                if each.name not in kept or _weight(each) >= _weight(kept[each.name]):
                    kept[each.name] = each
        is_sound &= not any(each.diagnosis for each in of_updates)
        return is_sound and not self._confounders and self._judged < len(self._steps)

    @property
    def _age(self) -> int:
        """The steps that the jobs have taken, with the present one."""
        return self._runs[0].headers[0].earlier_steps + self._judged

    def _rounding(self, step: MeasuredStep, gaps: Sequence[Gap]) -> Rounding:
        known = self._least.dtype, gaps, self._typical_error
        if not step.floor:
            return Rounding(*known, self._idle_at_first)
        floors = [each.floor for each in self._steps]
        floor = Floor(floors, self._judged - 1, self._age, self._idle_at_first)
        return MeasuredRounding(*known, floor)

    def _of_gradients(self, step: MeasuredStep) -> list[Ruling]:
        gaps = [each for each in step.gaps.values() if isinstance(each, Gap)]
        before, rounding = self._typical_error, self._rounding(step, gaps)
        judge = GradientJudge(self._runs, step, rounding)
        verdicts = judge.verdicts()
        if errors := [gap.distance.error for gap in gaps if gap.has_figures]:
            self._typical_error = max(median(errors), 1e-9, before if step.is_extra else 0.0)
        shared = 0.0 if step.is_extra else judge.factor_on_all, judge.factor_on_a_kind
        self._shared_bounds = [*map(max, self._shared_bounds, shared)]
        for each in (each for each in verdicts if each.agrees):
            factor, error = self._bounds.get(each.name, (0.0, 0.0))
            self._bounds[each.name] = max(factor, each.bounds[0]), max(error, each.bounds[1])
            if step.floor and rounding.typical > MOST:
                each.doubt(_DROWNED)
        apart = [
            v for v in verdicts if v.diagnosis or v.why_unjudged in (BETWEEN, ROUTING, _DROWNED)
        ]
        if apart and not any(each.diagnosis and each.is_certain for each in apart):
            names = [each.name for each in apart if each.diagnosis]
            is_everywhere = 4 * len(apart) >= len(gaps)
            self._confounders = [
                *causes.confounders(self._runs, (step.a, step.b), step.padded, names, is_everywhere)
            ]
            for each in apart if self._confounders else ():
                each.doubt(self._confounders[0].cause)
        return verdicts

    def report(self, unjudged: Sequence[OpenQuestion], warnings: Sequence[str]) -> Report:
        """`unjudged` is what the recordings lack."""
        verdicts = [*self._gradients.values()]
        judged = [each for each in verdicts if not each.why_unjudged]
        of_updates = [each for each in self._updates.values() if not each.why_unjudged]
        last, dormant = self._steps[self._judged - 1], self._still_dormant()
        is_zero = {NEGLIGIBLE: True, ZERO: not dormant}
        a, b = map(_run, self._runs)
        return Report(
            a=a,
            b=b,
            steps=self._judged,
            first_step=self._steps[0].b.number,
            last_step=last.b.number,
            tolerance=self._least,
            has_noise_floor=any(step.floor for step in self._steps),
            gradients=self._rows(judged),
            grad_norm=self._row_of(self._norm, None if any(v.sign for v in judged) else "norm"),
            clipping=self._row_of(self._clipping, None),
            updates=self._rows(of_updates, suggests_patches=False),
            tensors=tuple(each.measure for each in judged),
            zero=tuple(each.name for each in verdicts if is_zero.get(each.why_unjudged or "")),
            unjudged=(*self._unjudged(is_zero), *unjudged),
            bounds=self._gathered_bounds(),
            cause=causes.likely_cause(verdicts),
            left_out=tuple(self._left_out()),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _still_dormant(self) -> bool:
        """Whether weights that start at zero may be why some gradients have stayed so."""
        steps = self._steps[: self._judged]
        of_each = [[gap for gap in step.gaps.values() if isinstance(gap, Gap)] for step in steps]
        dormant = [gap.name for gap in of_each[0] if gap.is_dormant]
        has_woken = any(gap.name in self._idle_at_first for gaps in of_each for gap in gaps)
        has_moved = any(
            g.name in dormant and all(g.update_norms) for gs in of_each[:-1] for g in gs
        )
        # Such weights may lie behind one another, as in adaLN-Zero.
        earlier = {gap.name for gaps in of_each[:-1] for gap in gaps}
        is_next = any(gap.is_dormant and gap.name not in earlier for gap in of_each[-1])
        return is_next or (bool(dormant) and not (has_woken or has_moved))

    def _rows(
        self, verdicts: Sequence[Ruling], suggests_patches: bool = True
    ) -> tuple[TableRow, ...]:
        kinds = defaultdict(list)
        for each in verdicts:
            kinds[folded(each.name)].append(each)

        def row(name: str, members: Sequence[Ruling]) -> TableRow:
            wrong = (each for each in members if each.sign and suggests_patches)
            patches = (p for each in wrong for p in self._patches_for(each.sign, each.name))
            worst = worst_of([each.measure for each in members])
            return TableRow(name, len(members), worst, tuple(dict.fromkeys(patches)))

        return tuple(row(*each) for each in kinds.items())

    def _row_of(self, found: Measure | None, sign: Sign | None) -> TableRow | None:
        if found is None:
            return None
        patches = [] if found.ok else self._patches_for(sign, found.tensor)
        return TableRow(found.tensor, 1, found, tuple(dict.fromkeys(patches)))

    def _patches_for(self, sign: Sign | None, name: str) -> list[str]:
        return causes.patches_for(sign, name, self._runs, _symptoms())

    def _unjudged(self, is_zero: dict[str, bool]) -> Iterator[OpenQuestion]:
        by_reason = defaultdict(list)
        for step in self._steps[: self._judged]:
            for name, why in (step.a.unreadable | step.b.unreadable).items():
                by_reason[f"unreadable ({why})"].append(name)
        for prefix, verdicts in (("", self._gradients), ("the update of ", self._updates)):
            for each in verdicts.values():
                if each.why_unjudged and not is_zero.get(each.why_unjudged):
                    by_reason[each.why_unjudged].append(prefix + each.name)
        remedies = dict(self._confounders)
        for why, names in by_reason.items():
            how = remedies.get(why) or advice.to_settle(why, self._runs, why == _DROWNED)
            yield OpenQuestion(why, tuple(dict.fromkeys(names)), how)
        if self._is_norm_off_in_both:
            why = "in both runs, the norm that the job clips by is not that of its gradients"
            yield OpenQuestion(why, (), advice.ON_ONE_RANK)
        for cause, remedy in self._confounders[1:]:
            yield OpenQuestion(cause, (), remedy)

    def _gathered_bounds(self) -> Bounds | None:
        if not self._bounds:
            return None
        factors, errors = zip(*self._bounds.values(), strict=True)
        of_update = self._update_judge.bound
        return Bounds(
            whole_loss=_factor(self._shared_bounds[0]),
            one_kind=_factor(self._shared_bounds[1]),
            typical_tensor=(_factor(median(factors)), median(errors)),
            tensors={name: (_factor(off), error) for name, (off, error) in self._bounds.items()},
            whole_update=None if of_update is None else _factor(of_update),
        )

    def _left_out(self) -> Iterator[str]:
        gaps = [each for each in self._steps[0].gaps.values() if isinstance(each, Gap)]
        if constant := [gap.name for gap in gaps if gap.x.is_constant and gap.size > 1]:
            rows = listed([*dict.fromkeys(map(folded, constant))])
            yield f"the order of the elements where weights start constant: {rows}"
        if pooled := [gap.name for gap in gaps if gap.x.count * gap.y.count > 1]:
            yield f"single layers, where the runs name them otherwise: {listed(pooled)}"
        if self._norm is None:
            yield "the gradient norm, since a job reported none"
        agreeing = [each.gap for each in self._gradients.values() if each.agrees and each.gap]
        if any(gap.is_of_version_1 for gap in agreeing):
            yield "the clipping and the updates, which a recording of version 1 lacks"
        elif self._has_seen_updates and (
            lost := sum(g.name not in self._updates for g in agreeing)
        ):
            yield f"{lost} updates that are lost in the weights' own rounding"


def _factor(logarithm: float) -> float:
    return math.exp(min(logarithm, 100))


def _weight(verdict: Ruling) -> tuple[int, float]:
    """Wrong says more than not judged, that more than agreeing, and that more than zero."""
    if verdict.why_unjudged in (ZERO, NEGLIGIBLE):
        return 0, verdict.why_unjudged == NEGLIGIBLE
    error = verdict.gap.distance.error if verdict.gap else 0.0
    return 3 if verdict.diagnosis else 2 if verdict.why_unjudged else 1, error


def _more_telling(so_far: Measure | None, new: Measure | None) -> Measure | None:
    return worst_of(found) if (found := [*filter(None, (so_far, new))]) else None


def _run(recording: Recording) -> RecordedRun:
    first = recording.headers[0]
    return RecordedRun(
        folder=recording.name,
        framework=first.framework,
        ranks=first.world_size,
        layout=recording.sizes,
        modes=tuple(first.modes),
        versions=first.versions,
        patches=tuple(recording.of_any_rank("patches")),
        acted=tuple(recording.of_any_rank("acted")),
    )
