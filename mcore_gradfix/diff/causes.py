"""What the verdicts on all the tensors say together: the norm, the likely cause, and the patch."""

import math
import statistics
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ..compare.rows import Measure
from ..patching.declaration import Sign, Symptom
from .judge import Verdict
from .reading import Recording, Step
from .tolerance import Tolerance

NORM = "gradient norm"


def norm_verdict(
    a: Step, b: Step, verdicts: Sequence[Verdict], allowed: Tolerance
) -> Verdict | None:
    """Each run's own gradients give its right norm, however coarse the dtype."""
    if not a.grad_norms or not b.grad_norms:
        return None
    own_a, own_b = (math.hypot(*(each.norms[side] for each in verdicts)) for side in (0, 1))
    ours = next(iter(a.grad_norms.values()))
    if not (own_a and own_b and 0 < ours < math.inf):
        return None
    is_sound = all(each.measure.ok for each in verdicts)
    expected = ours * own_b / own_a if is_sound else ours
    tolerance = max(Tolerance.of("fp32").scale, Tolerance.of(allowed.dtype).scale / 4)

    def gap(norm: float, reference: float) -> float:
        return abs(norm / reference - 1) if math.isfinite(norm) else math.inf

    rank, theirs = max(b.grad_norms.items(), key=lambda each: gap(each[1], expected))
    agree = max(b.grad_norms.values()) <= min(b.grad_norms.values()) * (1 + tolerance)
    diagnosis = None
    if gap(theirs, expected) > tolerance:
        side, off = max(
            (("", theirs / own_b), (" in A", ours / own_a)), key=lambda e: abs(e[1] - 1)
        )
        why = "counts replicas again" if off > 1 else "leaves shards out"
        diagnosis = f"{why}{side}" if is_sound else "follows from the gradients"
    wrong = int(diagnosis is not None)
    measure = Measure(
        theirs / ours, gap(theirs, expected), tolerance, NORM, rank, wrong, agree, diagnosis
    )
    return Verdict(measure, "norm" if wrong and is_sound else None)


def likely_cause(verdicts: Sequence[Verdict], allowed: Tolerance) -> str | None:
    judged = [each for each in verdicts if not each.why_unjudged]
    wrong = [each for each in judged if each.sign and any(each.norms)]
    signs = {each.sign for each in wrong}
    if not wrong:
        return None
    if "replicas" in signs:
        return "a reduction is missing, so replicas will drift apart"
    ratios = [each.measure.ratio for each in wrong]
    is_everywhere = len(wrong) > 0.9 * len(judged)
    if (
        signs == {"factor"}
        and is_everywhere
        and max(ratios) <= min(ratios) * (1 + 2 * allowed.scale)
    ):
        return "one factor is on all the gradients: the loss's divisor, or the reduction's"
    if signs == {"factor"}:
        return "a reduction too many, a wrong divisor, or a backward function with a wrong factor"
    if not is_everywhere:
        return "a wrong shard, or a wrong backward function between these tensors and the others"
    # A lost term shortens the sum by as much as it turns it. Noise turns it, and keeps its length.
    size, gap = statistics.median(ratios), statistics.median(each.measure.error for each in wrong)
    if size < 1 and gap**2 < 2 * (1 - size**2):
        return "B's sum lacks a term that A's has, as when a micro-batch is lost"
    if size > 1 and gap**2 < 2 * (size**2 - 1):
        return (
            "B's sum has a term that A's lacks, as when a micro-batch counts twice, or A loses one"
        )
    return "the forward pass differs: dropout, another loss, or other weights on the micro-batches"


def patches_for(
    verdict: Verdict, runs: Sequence[Recording], symptoms: Mapping[str, Symptom]
) -> list[str]:
    """Those that a run lacks, whose fault would look like this on that run's layout."""
    if verdict.sign is None:
        return []
    return [
        patch
        for run in runs
        for patch in run.missing
        if patch in symptoms and _fits(symptoms[patch], verdict.sign, verdict.measure.tensor, run)
    ]


def _fits(symptom: Symptom, sign: Sign, name: str, run: Recording) -> bool:
    traits = {*run.sizes, *run.headers[0].modes}
    return (
        sign in symptom.signs
        and all(traits.intersection(need.split("|")) for need in symptom.needs)
        and any(fnmatchcase(name, pattern) for pattern in symptom.tensors)
    )
