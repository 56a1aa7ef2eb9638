"""Put faults in the place of a sound recording's parts, and ask `diff`'s own judge."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mcore_gradfix.compare.rows import folded
from mcore_gradfix.diff import Report, api, diff, gaps
from mcore_gradfix.diff.reading import read
from mcore_gradfix.diff.sketch import Sketch
from mcore_gradfix.diff.steps import MeasuredStep
from mcore_gradfix.diff.tensors import Tensor
from mcore_gradfix.record.file import NOISE_FLOOR, Part

from .jobs import REFERENCE, STEPS, Job
from .planting import LOST, Fault, planted

Replaced = Mapping[tuple[int, str], Sequence[Part]]
"""By step and name."""


class Pair:
    """Only a replaced tensor is measured again, which is a hundred times quicker than `diff`.

    B's reported norm and clipping are taken out, or they would give a planted fault away.
    """

    def __init__(self, reference: Path, other: Path) -> None:
        self._runs = read(str(reference)), read(str(other))
        for step in self._runs[1].steps:
            step.grad_norms.clear()
            for name, parts in step.parts.items():
                step.parts[name] = [(rank, part._replace(clipped_by=None)) for rank, part in parts]
        self._dtype = self._runs[0].dtype
        self._steps = api.measure(self._runs, self._dtype, STEPS)

    @property
    def parts(self) -> dict[tuple[int, str], Part]:
        return {
            (number, name): gap.y.parts[0][0][1]
            for number, step in enumerate(self._steps, 1)
            for name, gap in step.gaps.items()
            if isinstance(gap, gaps.Gap)
        }

    def report(self, replaced: Replaced, has_floor: bool) -> Report:
        steps = [self._with(replaced, number, step) for number, step in enumerate(self._steps, 1)]
        if not has_floor:
            steps = [dataclasses.replace(step, floor={}, floor_of_updates={}) for step in steps]
        return api.judged(self._runs, self._dtype, steps, STEPS)

    @staticmethod
    def _with(replaced: Replaced, number: int, step: MeasuredStep) -> MeasuredStep:
        pairs = []
        for (at, name), parts in replaced.items():
            if at == number and isinstance(gap := step.gaps[name], gaps.Gap):
                sound = gap.y.parts[0][0][1]
                own = (sound._replace(values=p.values, clipped_by=p.clipped_by) for p in parts)
                # The update is left as it was, which replicas with other gradients would not share.
                ranks = [p._replace(change=(), is_shard=None) if len(parts) > 1 else p for p in own]
                pairs.append((gap.x, Tensor(name, [[(0, part) for part in ranks]])))
        return dataclasses.replace(step, gaps={**step.gaps, **gaps.measure(pairs)})


def _scaled(part: Part, factor: float) -> list[Part]:
    sketch = Sketch.of(part.values).scaled(factor)
    waves = (number for each in sketch.spectrum or () for number in (each.real, each.imag))
    return [part._replace(values=[sketch.norm, *sketch.buckets, *waves])]


def _reference(job: Job, root: Path) -> Path:
    if not ((folder := job.record(root, REFERENCE)) / NOISE_FLOOR).exists():
        job.record(root, REFERENCE, record_noise=True)
    return folder


def sound_pair(job: Job, way: str, root: Path) -> dict[str, Any]:
    """Its verdicts, and those for a factor on all its tensors, and on each kind."""
    reference, other = _reference(job, root), job.record(root, way)
    report, pair = diff(reference, other), Pair(reference, other)
    parts = pair.parts

    def verdict(factor: float, kind: str | None = None, has_floor: bool = True) -> str:
        chosen = (key for key in parts if kind in (None, folded(key[1])))
        return pair.report({k: _scaled(parts[k], factor) for k in chosen}, has_floor).verdict

    kinds = {kind: verdict(1.1, kind) for kind in dict.fromkeys(folded(n) for _, n in parts)}
    return {
        "job": str(job),
        "batch": job.batch,
        "way": way,
        "with_floor": report.verdict,
        "without_floor": pair.report({}, False).verdict,
        "bounds": report.bounds
        and [report.bounds.whole_loss, report.bounds.one_kind, report.bounds.typical_tensor[0]],
        "loss_1.02": [verdict(1.02), verdict(1 / 1.02)],
        "loss_1.05_without_floor": verdict(1.05, has_floor=False),
        "kinds": len(kinds),
        "kinds_not_found": {kind: each for kind, each in kinds.items() if each != "differs"},
        "bytes": (other / "rank-00000.jsonl").stat().st_size / STEPS / len({n for _, n in parts}),
    }


def _is_past_the_bound(fault: Fault, name: str, report: Report) -> bool:
    factor, error = report.bounds.tensors.get(name, (0, 0)) if report.bounds else (0, 0)
    return fault.error >= error or (fault.factor or -math.inf) >= factor


def mutated(job: Job, has_floor: bool, root: Path) -> Iterator[dict[str, Any]]:
    reference, (other, faults) = _reference(job, root), planted(job, root)
    pair = Pair(reference, other)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    counts["none"][pair.report({}, has_floor).verdict] += 1
    for name, of_tensor in faults.items():
        for fault in (f for f in of_tensor if f.kind != LOST or f is of_tensor[0]):
            report = pair.report({(fault.step, name): fault.parts}, has_floor)
            counts[fault.kind][report.verdict] += 1
            counts[fault.kind]["missed"] += report.ok and _is_past_the_bound(fault, name, report)
    for first in range(1, STEPS + 1):
        lost = ((n, f) for n, each in faults.items() for f in each if f.kind == LOST)
        report = pair.report({(f.step, n): f.parts for n, f in lost if f.step >= first}, has_floor)
        kind = f"{LOST} in all tensors, from step {first}"
        counts[kind].update({report.verdict: 1, "missed": report.ok})
    for kind, count in counts.items():
        yield {"job": str(job), "has_floor": has_floor, "fault": kind, **count}
