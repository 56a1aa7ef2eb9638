"""A report as text."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..compare.output import labelled, listed, paragraphs, what_next
from ..compare.rows import folded
from .results import Bounds, DiffResults, RecordedRun, TableRow

_MAX_ALIKE = 8


def render(report: DiffResults) -> str:
    return paragraphs(part(report) for part in (_header, _table, _notes, _verdict))


def _header(report: DiffResults) -> Iterator[str]:
    for label, run in (("A", report.a), ("B", report.b)):
        yield from labelled(label, f"{run.folder}: {_job(run)}; {_patches(run)}")
    ours, theirs = report.a.versions, report.b.versions
    versions = (
        f"{name}=={ours[name]}"
        if ours.get(name) == theirs.get(name)
        else f"{name}: {ours.get(name, 'none')} in A and {theirs.get(name, 'none')} in B"
        for name in {**ours, **theirs}
    )
    yield from labelled("Versions", ", ".join(versions))


def _job(run: RecordedRun) -> str:
    layout = (f"{axis}={size}" for axis, size in run.layout.items() if axis != "ranks")
    ranks = f"{run.framework} on {run.ranks} rank{'s' * (run.ranks > 1)}"
    return ", ".join((ranks, *layout, *run.modes))


def _patches(run: RecordedRun) -> str:
    if run.acted:
        return f"changed by {', '.join(run.acted)}"
    return "no patch had to act" if run.patches else "no patch in force"


def _label(row: TableRow) -> str:
    return f"{row.name} ({row.tensors})" if row.tensors > 1 else row.name


def _explanation(row: TableRow) -> str:
    patches = f": may be fixed by {' or '.join(row.patches)}" if row.patches else ""
    return f"  ^ {row.worst.diagnosis}{patches}"


def _table(report: DiffResults) -> Iterator[str]:
    updates = [dataclasses.replace(row, name=f"update of {row.name}") for row in report.updates]
    wrong = [row for row in (*report.gradients, *updates) if not row.worst.ok]
    closest = (
        []
        if wrong
        else [
            max(rows, key=lambda row: row.worst.error)
            for rows in (report.gradients, updates)
            if rows
        ]
    )
    if not (wrong or closest):
        return
    width = max(40, *(len(_label(row)) + 1 for row in (*wrong, *closest)))

    def line(row: TableRow) -> str:
        found = row.worst
        return (
            f"{_label(row):<{width}}{found.ratio:9.3f}{found.error:9.1e}{'' if found.ok else ' !'}"
        )

    yield f"{'B against A, where they differ most':<{width}}{'ratio':>9}{'error':>9}"
    yield from map(line, closest)
    groups = defaultdict(list)
    for row in sorted(wrong, key=lambda row: -row.worst.error):
        groups[_explanation(row)].append(row)
    for explanation, alike in groups.items():
        shown = alike if len(alike) <= _MAX_ALIKE else alike[: _MAX_ALIKE - 1]
        yield from map(line, shown)
        if len(shown) < len(alike):
            yield f"and {len(alike) - len(shown)} more rows"
        yield explanation
    for row in filter(None, (report.grad_norm, report.clipping)):
        if not row.worst.ok:
            yield from (line(row), _explanation(row))
        elif row is report.grad_norm:
            yield line(row)
    count = sum(row.worst.wrong_tensors for row in report.gradients)
    agree = all(row.worst.replicas_agree for row in report.rows)
    yield f"{f'wrong gradients, of {len(report.tensors)}':<{width}}{count:>9}"
    yield f"{'replicas':<{width}}{'agree' if agree else 'DIFFER':>9}"


def _kinds(names: Sequence[str]) -> str:
    return listed([*dict.fromkeys(map(folded, names))])


def _notes(report: DiffResults) -> Iterator[str]:
    if report.cause:
        yield from labelled("Likely", report.cause)
    for warning in report.warnings:
        yield from labelled("Warning", warning)
    for each in report.unjudged:
        which = f"{len(each.tensors)}, {each.why}: {_kinds(each.tensors)}"
        yield from labelled("Unjudged", which if each.tensors else each.why)
    if report.zero:
        yield from labelled("Zero", f"{len(report.zero)} in both runs: {_kinds(report.zero)}")
    how = "measured by the noise floor" if report.has_noise_floor else "with no noise floor"
    yield from labelled("Rounding", f"that of {report.tolerance.dtype}, {how}")
    if report.ok and report.bounds:
        yield from labelled("Rules out", _ruled_out(report.bounds))
    if report.left_out:
        yield from labelled("Left out", "; ".join(report.left_out))


def _times(factor: float) -> str:
    """Rounded up, to two digits beyond the 1."""
    digits = max(0, 1 - math.floor(math.log10(max(factor - 1, 1e-9))))
    return f"{math.ceil(factor * 10**digits) / 10**digits:.{digits}f}"


def _percent(error: float) -> str:
    return f"{100 * (float(_times(1 + error)) - 1):.4g}%"


def _ruled_out(bounds: Bounds) -> str:
    factor, error = bounds.typical_tensor
    loosest = max(bounds.tensors, key=lambda name: bounds.tensors[name][0])
    most_factor, most_error = map(max, zip(*bounds.tensors.values(), strict=True))
    update = f" and of {_times(bounds.whole_update)} on the update" if bounds.whole_update else ""
    return (
        f"a factor of {_times(bounds.one_kind)} on one parameter in all layers{update}. On one "
        f"tensor, typically a factor of {_times(factor)} or an error of {_percent(error)}, and at "
        f"worst {_times(most_factor)} or {_percent(most_error)}. The loosest is {loosest}"
    )


def _verdict(report: DiffResults) -> Iterator[str]:
    first, last = report.first_step, report.last_step
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    acted = [side for side, run in (("A", report.a), ("B", report.b)) if run.acted]
    if report.verdict == "differs":
        yield f"DIFFERENT: the runs part in step {last}."
    elif report.bounds and report.ok:
        patched = f", ONLY WITH THE PATCHES that acted in {' and '.join(acted)}" * bool(acted)
        yield (
            f"MATCH{patched}: {len(report.tensors)} gradients agree in {steps}, which rules out a "
            f"factor of {_times(report.bounds.whole_loss)} on the loss."
        )
    else:
        yield f"NOT JUDGED: no fault was found in {steps}, but not all could be judged."
    yield from what_next(next_step(report))


def next_step(report: DiffResults) -> str:
    if report.verdict == "not_judged":
        return report.unjudged[0].how_to_settle
    if report.ok:
        if report.a.acted or report.b.acted:
            return "keep the patches on in the real job: MCORE_GRADFIX=1 COMMAND"
        return "nothing. Record again when the job or a release changes"
    if patches := [*dict.fromkeys(patch for row in report.rows for patch in row.patches)]:
        which = f"{listed(patches)} among them"
        return f"record again with the patches on, {which}: mcore-gradfix record OUT -- COMMAND"
    return (
        "do not train this way. Record runs between the two, with one setting changed at a time, "
        "to find the one that brings the difference"
    )
