"""What the verdicts on all the tensors say together: the likely cause, and the patch."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..compare.output import listed
from ..patching.declaration import Sign, Symptom
from ..record.file import UNNAMED
from .judge import ROUTED, Ruling
from .reading import RecordedStep, Recording


class Confounder(NamedTuple):
    """What makes two sound runs differ."""

    cause: str
    remedy: str


def confounders(
    runs: Sequence[Recording],
    steps: Sequence[RecordedStep],
    padded: Sequence[str],
    wrong: Sequence[str],
    is_everywhere: bool,
) -> Iterator[Confounder]:
    """`wrong` names the gradients that differ. Randomness would reach most of them."""
    rates = [*dict.fromkeys(each for run in runs for each in run.of_any_rank("randomness"))]
    rates = rates if is_everywhere else []
    if named := [each.partition("=")[0] for each in rates if each != UNNAMED]:
        flags = " ".join(f"--{name} 0" for name in dict.fromkeys(named))
        stacks = [run.headers[0].versions for run in runs]
        if any("megatron-core" in each and "ms-swift" not in each for each in stacks):
            flags = flags.replace("_", "-")
        cause = f"dropout is on ({listed([each for each in rates if each != UNNAMED])})"
        remedy = f"record both again without it, in the model's config or by: {flags}"
        yield Confounder(cause, remedy)
    elif rates:
        yield Confounder(UNNAMED, "turn off dropout and any other noise, and record both again")
    sizes = [*map(_micro_batch_size, runs, steps)]
    settings = [*dict.fromkeys(each for run in runs for each in run.of_any_rank("balancing"))]
    if all(sizes) and max(sizes) > 1.25 * min(sizes):
        is_own_script = any(run.headers[0].framework == "torch" for run in runs)
        if settings or (
            is_own_script and any(ROUTED.search(n) and "expert" not in n for n in wrong)
        ):
            yield Confounder(
                f"B's micro-batches are {sizes[1] / sizes[0]:.2g} times as large as A's, and "
                f"{listed(settings) or 'an MoE loss of the script, if it has one,'} balances the "
                "experts over each",
                "record both with one micro-batch size, or without that balancing, as with: "
                "--moe-aux-loss-coeff 0",
            )
    if padded:
        yield Confounder(
            f"the runs pad the vocabulary differently, in {listed(padded)}, and the padding takes "
            "part in the softmax",
            "record both with one padded size. Megatron pads to TP times this, so halve it where "
            "TP doubles: --make-vocab-size-divisible-by",
        )


def _micro_batch_size(run: Recording, step: RecordedStep) -> float:
    """0 if it is not known. Zeros and the commonest value may pad, and CP cuts the samples up."""
    inputs = (sum(n[1:]) - max(n[1:]) for kind, n in step.samples.items() if kind != "labels")
    parts = run.sizes.get("CP", 1) * run.sizes.get("SP", 1)
    return max(inputs, default=0) * parts / step.passes if step.passes else 0.0


def likely_cause(verdicts: Sequence[Ruling]) -> str | None:
    judged = [each for each in verdicts if each.gap and each.gap.has_figures]
    wrong = [each for each in verdicts if each.sign and each.gap]
    signs = {each.sign for each in wrong}
    if not wrong:
        return None
    if "replicas" in signs:
        return "a reduction is missing, so replicas will drift apart"
    if all(each.gap and each.gap.empty_rank for each in wrong):
        return "a rank's shards of the gradients are lost"
    ratios = [each.measure.ratio for each in wrong]
    size, gap = statistics.median(ratios), statistics.median(each.measure.error for each in wrong)
    is_everywhere = len(wrong) > 0.7 * len(judged)
    is_factor = 2 * sum(each.sign == "factor" for each in wrong) > len(wrong)
    spread = statistics.median(abs(ratio - size) for ratio in ratios)
    if is_factor and is_everywhere and spread <= abs(size - 1) / 2:
        return "one factor is on all the gradients: the loss's divisor, or the reduction's"
    if signs == {"factor"}:
        return "a reduction too many, a wrong divisor, or a backward function with a wrong factor"
    if len(wrong) <= 0.9 * len(judged):
        return "a wrong shard, or a wrong backward function between these tensors and the others"
    # A lost term shortens the sum by as much as it turns it. Noise turns it, and keeps its length.
    if size < 1 and gap**2 < 2 * (1 - size**2):
        return "B's sum lacks a term that A's has, as when a micro-batch is lost"
    if size > 1 and gap**2 < 2 * (size**2 - 1):
        return (
            "B's sum has a term that A's lacks, as when a micro-batch counts twice, or A loses one"
        )
    return "the forward pass differs: another loss, or other weights on the micro-batches"


def patches_for(
    sign: Sign | None, name: str, runs: Sequence[Recording], symptoms: Mapping[str, Symptom]
) -> list[str]:
    """Those that a run lacks, whose fault would look like this on that run's layout."""
    return [
        patch
        for run in runs
        for patch in run.missing
        if sign and patch in symptoms and _fits(symptoms[patch], sign, name, run)
    ]


def _fits(symptom: Symptom, sign: Sign, name: str, run: Recording) -> bool:
    traits = {*run.sizes, *run.headers[0].modes}
    return (
        sign in symptom.signs
        and all(traits.intersection(need.split("|")) for need in symptom.needs)
        and any(fnmatchcase(name, pattern) for pattern in symptom.tensors)
    )
