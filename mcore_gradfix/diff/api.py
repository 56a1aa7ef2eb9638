"""Open two recordings, refuse what cannot be compared, and compare the rest."""

import os
import shlex
from collections.abc import Iterator, Sequence

from ..compare.errors import CannotJudge
from ..compare.output import listed
from ..record.file import DTYPES
from . import matching
from .comparison import StepwiseComparison
from .reading import Recording, read
from .report import Report
from .results import OpenQuestion
from .steps import MeasuredStep, measured, noise_floor_of, with_floor


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    trust_samples: bool = False,
    steps: int | None = None,
) -> Report:
    """Compare the run recorded in folder `b` with the one in `a`.

    Args:
        dtype: The one whose tolerance holds, instead of the coarsest that the runs used.
        trust_samples: Compare the runs even if their samples seem to differ.
        steps: Compare only this many, from the first that was recorded.

    Raises:
        CannotJudge: The runs cannot be compared at all. The message names the cause.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    runs = read(os.fspath(a)), read(os.fspath(b))
    if os.path.samefile(a, b):
        raise CannotJudge(f"both runs are {runs[0].name}, which cannot differ from itself")
    dtype = dtype or max((run.dtype for run in runs), key=DTYPES.index)
    wanted = steps or max(run.asked for run in runs)
    return judged(runs, dtype, measure(runs, dtype, wanted), wanted, trust_samples)


def measure(runs: Sequence[Recording], dtype: str, wanted: int) -> list[MeasuredStep]:
    count = min(wanted, *(run.asked for run in runs))
    found = [*measured(runs[0], runs[1], count)]
    for side, run in enumerate(runs):
        if floor := noise_floor_of(run):
            found = with_floor(found, side, run, floor, dtype)
    return found


def judged(
    runs: Sequence[Recording],
    dtype: str,
    steps: Sequence[MeasuredStep],
    wanted: int,
    trusts_samples: bool = False,
) -> Report:
    of_runs = zip("AB", runs, strict=True)
    warnings = [f"{side}: {text}" for side, run in of_runs for text in run.of_any_rank("warnings")]
    comparison = StepwiseComparison(runs, dtype, steps)
    for step in steps:
        warnings += _about_the_samples(runs, step, trusts_samples)
        if not comparison.judge_next():
            break
    report = comparison.report([*_lacking(runs, steps, wanted)], warnings)
    if not (report.tensors or report.unjudged):
        raise CannotJudge(
            f"no gradient could be judged: all are zero in both runs, {listed(report.zero)}"
        )
    return report


def _about_the_samples(runs: Sequence[Recording], step: MeasuredStep, trusts: bool) -> list[str]:
    a, b = step.a, step.b
    if any(len(each.ranks) < len(run.headers) for run, each in zip(runs, (a, b), strict=True)):
        return []
    if not matching.compared_inputs(a, b):
        return ["the samples were not compared, since no input was seen in both"]
    if not (other := " and ".join(matching.other_inputs(a, b))):
        return []
    cause = f"the runs saw other samples in step {b.number}: their {other} differ"
    if a.number != b.number:
        cause += f", and A was in step {a.number}. One left an update out, as after an overflow"
    if not trusts:
        raise CannotJudge(
            f"{cause}. Give both the same global batch, in the same order, with no "
            "micro-batch left out. If they had, pass --trust-samples"
        )
    return [cause]


def _lacking(
    runs: Sequence[Recording], steps: Sequence[MeasuredStep], wanted: int
) -> Iterator[OpenQuestion]:
    if (count := sum(not step.is_extra for step in steps)) < wanted:
        each = (
            f"{run.name} has {min(len(run.steps), run.asked)}"
            + f", since its job ended before {run.asked}" * (len(run.steps) < run.asked)
            for run in runs
        )
        words = ["mcore-gradfix", "diff", "--steps", str(count), "--", *(r.name for r in runs)]
        how = f"record both again in full, or compare just what both have: {shlex.join(words)}"
        yield OpenQuestion(
            f"not all of {wanted} steps were recorded: {', and '.join(each)}", (), how
        )
    for side, run in zip("AB", runs, strict=True):
        for step in run.steps[:count]:
            held = [(rank, part) for each in step.parts.values() for rank, part in each]
            unknown = {rank for rank, part in held if part.is_of_version_1 and any(part.values)}
            if step.grad_norms and unknown - step.grad_norms.keys():
                why = f"in {side}, only some ranks computed a gradient norm, so only those may clip"
                yield OpenQuestion(
                    why, (), "record both again with this release, which sees clipping"
                )
                break
