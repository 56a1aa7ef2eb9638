"""A report as text."""

from collections import defaultdict
from collections.abc import Iterator

from ..compare.output import labelled, paragraphs
from ..compare.rows import folded
from .judge import ZERO
from .report import Report, Row, Run, listed

_MAX_ALIKE = 8


def render(report: Report) -> str:
    return paragraphs(part(report) for part in (_header, _table, _notes, _verdict))


def _header(report: Report) -> Iterator[str]:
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


def _job(run: Run) -> str:
    layout = (f"{axis}={size}" for axis, size in run.layout.items() if axis != "ranks")
    ranks = f"{run.framework} on {run.ranks} rank{'s' * (run.ranks > 1)}"
    return ", ".join((ranks, *layout, *run.modes))


def _patches(run: Run) -> str:
    if run.acted:
        return f"changed by {', '.join(run.acted)}"
    return "no patch had to act" if run.patches else "no patch in force"


def _label(row: Row) -> str:
    return f"{row.name} ({row.tensors})" if row.tensors > 1 else row.name


def _explanation(row: Row) -> str:
    patches = f": may be fixed by {' or '.join(row.patches)}" if row.patches else ""
    return f"  ^ {row.worst.diagnosis}{patches}"


def _table(report: Report) -> Iterator[str]:
    wrong = [row for row in report.gradients if not row.worst.ok]
    closest = [] if wrong else [max(report.gradients, key=lambda row: row.worst.error)]
    width = max(40, *(len(_label(row)) + 1 for row in (*wrong, *closest, *report.rows[-1:])))

    def line(row: Row) -> str:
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
    if norm := report.grad_norm:
        yield line(norm)
        yield from [] if norm.worst.ok else [_explanation(norm)]
    count = sum(row.worst.wrong_tensors for row in wrong)
    agree = all(row.worst.replicas_agree for row in report.gradients)
    yield f"{f'wrong gradients, of {len(report.tensors)}':<{width}}{count:>9}"
    yield f"{'replicas':<{width}}{'agree' if agree else 'DIFFER':>9}"


def _notes(report: Report) -> Iterator[str]:
    if report.cause:
        yield from labelled("Likely", report.cause)
    for warning in report.warnings:
        yield from labelled("Warning", warning)
    for each in report.unjudged:
        rows = [*dict.fromkeys(map(folded, each.tensors))]
        is_new_adapter = each.why == ZERO and any("lora_A" in row for row in rows)
        advice = ". lora_A has no gradient until lora_B has moved: record with --steps 3"
        text = f"{len(each.tensors)}, {each.why}: {listed(rows)}{advice * is_new_adapter}"
        yield from labelled("Unjudged", text)
    allowed = report.tolerance
    later = " and what the updates made of it" if report.steps > 1 else ""
    yield from labelled(
        "Allowed",
        f"an error of {allowed.error:.1e} and a ratio within {allowed.scale:.1e} of 1, for "
        f"rounding in {allowed.dtype}{later}",
    )
    if report.left_out:
        yield from labelled("Left out", "; ".join(report.left_out))


def _verdict(report: Report) -> Iterator[str]:
    if not report.ok:
        yield f"DIFFERENT: the runs part in step {report.steps}."
        return
    unjudged = sum(len(each.tensors) for each in report.unjudged)
    steps = f"{report.steps} step{'s' * (report.steps > 1)}"
    rest = f", and {unjudged} could not be judged" if unjudged else ""
    yield f"MATCH: {len(report.tensors)} gradients agree in {steps}{rest}."
