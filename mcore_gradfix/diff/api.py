"""Compare two recordings step by step, up to the first step in which they differ."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..compare.errors import CannotJudge
from ..compare.rows import folded, worst_of
from ..patches import discover
from ..patching import Symptom
from ..record.file import DTYPES
from . import causes, matching, outliers
from .judge import Judge, Verdict
from .reading import Recording, Step, read
from .report import Report, Row, Run, Unjudged, listed
from .tolerance import Tolerance


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    trust_samples: bool = False,
) -> Report:
    """Compare the gradients of the run recorded in folder `b` with those of the one in `a`.

    Args:
        dtype: The one whose tolerance holds, instead of the coarsest that the runs used.
        trust_samples: Compare the runs even if their samples seem to differ.

    Raises:
        CannotJudge: The runs cannot be compared. The message names the cause.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    runs = read(os.fspath(a)), read(os.fspath(b))
    if os.path.samefile(a, b):
        raise CannotJudge(f"both runs are {runs[0].name}, which cannot differ from itself")
    _require_all_steps(*runs)
    comparison = _Comparison(runs, dtype, trust_samples)
    for steps in zip(*(run.steps for run in runs), strict=False):
        if not comparison.add(*steps):
            break  # from here on the weights differ, and so would everything
    return comparison.report()


def _require_all_steps(*runs: Recording) -> None:
    """Two jobs that both end before the last step asked for are whole all the same."""
    short, long = sorted(runs, key=lambda run: len(run.steps))
    if len(short.steps) < min(len(long.steps), short.headers[0].steps):
        raise CannotJudge(
            f"{short.name} is cut off: its job ended after {len(short.steps)} of "
            f"{short.headers[0].steps} steps, and {long.name} has {len(long.steps)}"
        )


class _Comparison:
    def __init__(self, runs: tuple[Recording, Recording], dtype: str | None, trusts: bool) -> None:
        self._runs, self._trusts_samples = runs, trusts
        seen = (each for run in runs for step in run.steps for each in step.dtypes)
        self._dtype = dtype or max(seen, key=DTYPES.index)
        self._steps = 0
        self._verdicts: dict[str, Verdict] = {}
        """Of each tensor, the step that says most."""
        self._norm: Verdict | None = None
        self._unreadable: dict[str, str] = {}
        self._left_out: list[str] = []
        self._warnings = [
            f"{side}: {text}"
            for side, run in zip("AB", runs, strict=True)
            for text in run.of_any_rank("warnings")
        ]

    @property
    def _tolerance(self) -> Tolerance:
        return Tolerance.of(self._dtype, self._steps)

    def add(self, a: Step, b: Step) -> bool:
        """Whether they match."""
        self._steps += 1
        pairs = matching.pairs(a, b)
        self._compare_samples(a, b)
        verdicts = Judge(*self._runs, self._tolerance).verdicts(pairs)
        verdicts = outliers.set_aside(verdicts, self._tolerance)
        for each in verdicts:
            so_far = self._verdicts.get(each.measure.tensor)
            if so_far is None or so_far.why_unjudged or not each.measure.ok:
                self._verdicts[each.measure.tensor] = each
        norm = causes.norm_verdict(a, b, verdicts, self._tolerance)
        if self._norm is None or (norm and not norm.measure.ok):
            self._norm = norm
        self._unreadable |= a.unreadable | b.unreadable
        if self._steps == 1:
            self._describe([(x, y) for x, y in pairs if x.is_trained and y.is_trained], pairs)
        return all(each.measure.ok for each in (*verdicts, *filter(None, [norm])))

    def _compare_samples(self, a: Step, b: Step) -> None:
        if not matching.compared_inputs(a, b):
            self._warnings.append("the samples were not compared, since no input was seen in both")
        if other := " and ".join(matching.other_inputs(a, b)):
            cause = f"the runs saw other samples in step {self._steps}: their {other} differ"
            if not self._trusts_samples:
                raise CannotJudge(
                    f"{cause}. Give both the same global batch, in the same order, with no "
                    "micro-batch left out. If they had, pass --trust-samples"
                )
            self._warnings.append(cause)

    def _describe(self, trained: list[matching.Pair], pairs: list[matching.Pair]) -> None:
        whole = [(x, y) for x, y in trained if not x.has_gap and not y.has_gap]
        if constant := [x for x, _ in whole if x.is_constant and x.weights.size > 1]:
            rows = listed([*dict.fromkeys(folded(each.name) for each in constant)])
            self._left_out.append(f"the order of the elements where weights start constant: {rows}")
        if pooled := [x.name for x, y in trained if x.count * y.count > 1]:
            self._left_out.append(
                f"single layers, where the runs name them otherwise: {listed(pooled)}"
            )
        if padded := [x.name for x, y in pairs if matching.is_padded(x, y)]:
            self._warnings.append(
                f"the runs pad the vocabulary differently, in {listed(padded)}. Where the padding "
                "takes part in the softmax, it changes every gradient"
            )

    def report(self) -> Report:
        judged = [each for each in self._verdicts.values() if not each.why_unjudged]
        unjudged = [*self._unjudged()]
        if not judged:
            reasons = "; ".join(f"{each.why}: {listed(each.tensors)}" for each in unjudged)
            raise CannotJudge(f"no gradient could be judged. {reasons or 'Nothing was trained'}")
        rows = defaultdict(list)
        for each in judged:
            rows[folded(each.measure.tensor)].append(each)
        if split := [m.tensor for m, *_ in judged if m.ok and not m.replicas_agree]:
            self._warnings.append(f"replicas disagree alike in both runs, in {listed(split)}")
        if outliers.may_be_routing(judged, self._tolerance):
            self._warnings.append(
                f"in {self._dtype}, rounding can send a token to another expert, which changes "
                "gradients as a fault does. Compare in fp32 to be sure"
            )
        if self._norm is None:
            self._left_out.append("the gradient norm, since a job reported none")
        symptoms = {patch.name: patch.symptom for patch in discover() if patch.symptom}
        a, b = map(_run, self._runs)
        return Report(
            a=a,
            b=b,
            steps=self._steps,
            tolerance=self._tolerance,
            gradients=tuple(self._row(name, each, symptoms) for name, each in rows.items()),
            grad_norm=self._norm and self._row(causes.NORM, [self._norm], symptoms),
            tensors=tuple(each.measure for each in judged),
            unjudged=tuple(unjudged),
            cause=causes.likely_cause(judged, self._tolerance),
            left_out=tuple(self._left_out),
            warnings=tuple(dict.fromkeys(self._warnings)),
        )

    def _row(self, name: str, verdicts: Sequence[Verdict], symptoms: Mapping[str, Symptom]) -> Row:
        patches = (p for each in verdicts for p in causes.patches_for(each, self._runs, symptoms))
        worst = worst_of([each.measure for each in verdicts])
        return Row(name, len(verdicts), worst, tuple(dict.fromkeys(patches)))

    def _unjudged(self) -> Iterator[Unjudged]:
        reasons = {name: f"unreadable ({why})" for name, why in self._unreadable.items()}
        reasons |= {name: v.why_unjudged for name, v in self._verdicts.items() if v.why_unjudged}
        by_reason = defaultdict(list)
        for name, why in reasons.items():
            by_reason[why].append(name)
        return (Unjudged(why, tuple(names)) for why, names in by_reason.items())


def _run(recording: Recording) -> Run:
    first = recording.headers[0]
    return Run(
        folder=recording.name,
        framework=first.framework,
        ranks=first.world_size,
        layout=recording.sizes,
        modes=tuple(first.modes),
        versions=first.versions,
        patches=tuple(recording.of_any_rank("patches")),
        acted=tuple(recording.of_any_rank("acted")),
    )
