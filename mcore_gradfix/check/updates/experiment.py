"""The updates on one rank, then on the layout: unpatched, patched, and without each patch."""

from collections.abc import Callable
from typing import NamedTuple

from ...compare.rows import Measure, Row, fold
from ...harness.attribution import leaving_out_each
from ...harness.runs import Patches
from ..errors import CheckError
from ..options import BaseOptions
from ..results import UnjudgedSetting
from ..runs import explaining
from . import measure
from .runs import Taken, UpdateRuns

_OR_LEAVE_IT = "or judge the gradients alone, with --gradients-only"
_SEE_WHY = f"see why with --verbose, {_OR_LEAVE_IT}"
_TRY_A_RESUME = f"save and resume a short run before the long one, {_OR_LEAVE_IT}"
_NO_STATE = "a resume, since the job saves no state of its optimizer"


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
        judged = judged._replace(unjudged=(UnjudgedSetting(what, _TRY_A_RESUME),))
    without = {}
    is_mended = any(n in patched and _is_closer(patched[n], m) for n, m in unpatched.items())
    if isinstance(both[1], Taken) and is_mended:
        statuses = (each for rank in both[1].statuses for each in rank.values())
        others = leaving_out_each(statuses, options.patches)
        without = {n: measures(attempt(f"without {n}", rest)) for n, rest in others.items()}
    return judged._replace(rows=tuple(fold(unpatched, patched, without).values()))


def _is_closer(patched: Measure, unpatched: Measure) -> bool:
    return not unpatched.ok and (patched.ok or patched.error + patched.tolerance < unpatched.error)


def _unjudged(error: CheckError) -> Judged:
    return Judged(unjudged=(UnjudgedSetting(f"the optimizer, since {error}", _SEE_WHY),))
