"""The updates on one rank, then on the layout: unpatched, patched, and without each patch."""

from collections.abc import Callable
from typing import NamedTuple

from ...compare.rows import Measure, Row, fold
from ...harness.attribution import leaving_out_each
from ...harness.runs import Patches
from ...patches import discover
from ...patching import Harm
from ..errors import CheckError
from ..options import BaseOptions
from ..results import UnjudgedSetting
from ..runs import explaining
from . import measure
from .runs import Taken, UpdateRuns

_OF_UPDATES = {Harm.WRONG_UPDATE, Harm.FEW_UPDATES_OFF, Harm.ANOTHER_START, Harm.WRONG_NORM}
_OR_LEAVE_IT = "or judge the gradients alone, with --gradients-only"
_SEE_WHY = f"see why with --verbose, {_OR_LEAVE_IT}"
_TRY_A_RESUME = f"save and resume a short run before the long one, {_OR_LEAVE_IT}"
_NO_STATE = "a resume, since the job saves no state of its optimizer"
_TOO_SMALL = UnjudgedSetting(
    "the optimizer, since its first steps are lost in the weights' rounding",
    f"raise its learning rate or drop its warm-up for the check, {_OR_LEAVE_IT}",
)


class Judged(NamedTuple):
    rows: tuple[Row, ...] = ()
    unjudged: tuple[UnjudgedSetting, ...] = ()
    left_out: tuple[str, ...] = ()


def judge_updates(
    runs: UpdateRuns, options: BaseOptions, progress: Callable[[str], None]
) -> Judged:
    """What fails with the patches and without them may be this machine's doing, so is unjudged."""
    progress("the optimizer, one rank")
    try:
        with explaining("its run on one rank", 1, options) as limits:
            reference = runs.reference(options.patches, **limits)
    except CheckError as error:
        return _unjudged(error)
    if not measure.moves_visibly(reference):
        return Judged(unjudged=(_TOO_SMALL,))

    def attempt(name: str, patches: Patches) -> Taken | CheckError:
        progress(f"the optimizer, {name}")
        try:
            with explaining(f"its {name} run", 2, options) as limits:
                return runs.run(reference, patches, **limits)
        except CheckError as error:
            return error

    def measures(taken: Taken | CheckError) -> dict[str, Measure]:
        if isinstance(taken, CheckError):
            rows = (f"update by {rule}" for rule in reference.rules.values())
            return dict.fromkeys(rows, measure.failure(str(taken)))
        found = measure.of_the_updates(taken.ranks, reference, runs.tolerance)
        if isinstance(taken.resumed, str):
            found[measure.RESUMED_STEP] = measure.failure(f"fails with {taken.resumed}")
        elif taken.resumed:
            found |= measure.of_the_resume(taken.resumed, taken.ranks, runs.tolerance)
        return found

    both = attempt("unpatched", None), attempt("patched", options.patches)
    if isinstance(both[0], CheckError) and isinstance(both[1], CheckError):
        return _unjudged(both[0])
    unpatched, patched = map(measures, both)
    judged = Judged(left_out=() if reference.keeps_state else (_NO_STATE,))
    failures = [e.resumed for e in both if isinstance(e, Taken) and isinstance(e.resumed, str)]
    if len(failures) == len(both):
        del unpatched[measure.RESUMED_STEP], patched[measure.RESUMED_STEP]
        what = f"a resume, which fails with {failures[0]:.300}"
        judged = Judged(left_out=(what,))
        if reference.has_checkpoints:
            judged = Judged(unjudged=(UnjudgedSetting(what, _TRY_A_RESUME),))
    without = {}
    mended = {row for row, found in patched.items() if _is_closer(found, unpatched.get(row))}
    for name, others in _suspects(both[1], options) if mended else ():
        found = without[name] = measures(attempt(f"without {name}", others))
        if all(row in found and not _is_closer(found[row], unpatched[row]) for row in mended):
            break  # it alone is the cause
    return judged._replace(rows=tuple(fold(unpatched, patched, without).values()))


def _suspects(patched: Taken | CheckError, options: BaseOptions) -> list[tuple[str, Patches]]:
    """The patches that acted, each with the others. Those for gradients alone come last."""
    ranks = patched.statuses if isinstance(patched, Taken) else ()
    others = leaving_out_each((each for rank in ranks for each in rank.values()), options.patches)
    likely = {patch.name for patch in discover() if _OF_UPDATES & {*patch.harms}}
    return sorted(others.items(), key=lambda each: each[0] not in likely)


def _is_closer(found: Measure, before: Measure | None) -> bool:
    if before is None or before.ok:
        return False
    return found.ok or found.error + found.tolerance < before.error


def _unjudged(error: CheckError) -> Judged:
    return Judged(unjudged=(UnjudgedSetting(f"the optimizer, since {error}", _SEE_WHY),))
