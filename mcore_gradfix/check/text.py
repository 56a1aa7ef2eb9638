"""A report as text."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..compare.output import labelled, paragraphs, what_next
from ..compare.rows import FORWARD_DIFFERS, Measure, Row
from .advice import flag_for_one_ranks_updates, harms, next_step, own_layers
from .results import BY_DESIGN, Change, Results

_MAX_ALIKE = 8  # rows with one diagnosis; a wrong auxiliary loss reaches nearly every parameter


def render(report: Results) -> str:
    parts = (_header, _table, _shares, _against, _uncovered, _notes, _harms, _verdict)
    return paragraphs(part(report) for part in parts)


def _header(report: Results) -> Iterator[str]:
    settings, wording = report.settings, report.wording
    kind = f" ({report.model_type})" if report.model_type else ""
    device = f", on {settings['device']}" if "device" in settings else ""
    yield f"{report.model}{kind} at {report.layout}, {wording.how}{device}"
    yield from labelled("Job", wording.job or "")
    yield from labelled("Versions", ", ".join(f"{n}=={v}" for n, v in report.versions.items()))
    if changes := [_change(c) for c in report.shrunk if isinstance(c.real, int)]:
        others = [change.field for change in report.shrunk if not isinstance(change.real, int)]
        more = f"; to match: {', '.join(others)}" if others else ""
        yield from labelled("Shrunk", ", ".join(changes) + more)
    if report.changed:
        dashes = wording.before_a_change
        yield from labelled("Changed", ", ".join(dashes + _change(c) for c in report.changed))


def _change(change: Change) -> str:
    real, tiny = (
        textwrap.shorten(str(each), 40, placeholder="...") for each in (change.real, change.tiny)
    )
    return f"{change.field}={real}->{tiny}"


def _is_wrong(row: Row) -> bool:
    return any(found and not found.ok for found in (row.unpatched, row.patched))


def _cell(found: Measure | None) -> str:
    return f"{'-':>9}  " if found is None else f"{found.ratio:9.3f} {' ' if found.ok else '!'}"


def _label(row: Row) -> str:
    return f"{row.name} ({row.tensors})" if row.tensors > 1 else row.name


def _explanations(row: Row) -> tuple[str, ...]:
    if row.patched and str(row.patched.diagnosis).startswith(BY_DESIGN):
        return (str(row.patched.diagnosis),)
    if row.patched and not row.patched.ok:
        helping = ", ".join(fix.patch for fix in row.fixes)
        though = f", though closer with {helping}" if helping else ""
        return (f"{row.patched.diagnosis}: NOT FIXED{though}",)
    patches = defaultdict(list)
    for fix in row.fixes:
        patches[fix.diagnosis].append(fix.patch)
    lines = [f"{what}: fixed by {', '.join(names)}" for what, names in patches.items()]
    if not lines and row.unpatched and not row.unpatched.ok:
        fixed = ": fixed by the patches together" if row.patched else ""
        lines.append(f"{row.unpatched.diagnosis}{fixed}")
    return tuple(lines)


def _grouped(rows: Iterable[Row], width: int) -> Iterator[str]:
    groups = defaultdict(list)
    for row in rows:
        groups[_explanations(row)].append(row)
    for explanations, alike in groups.items():
        alike.sort(key=lambda row: -(row.unpatched or row.patched).error)  # type: ignore[union-attr]
        shown = alike if len(alike) <= _MAX_ALIKE else alike[: _MAX_ALIKE - 1]
        for row in shown:
            yield f"{_label(row):<{width}}{_cell(row.unpatched)}{_cell(row.patched)}".rstrip()
        if len(shown) < len(alike):
            yield f"and {len(alike) - len(shown)} more rows"
        yield from (f"  ^ {line}" for line in explanations)


def _width(rows: Sequence[Row]) -> int:
    return max(40, *(len(_label(row)) + 1 for row in rows))


def _table(report: Results) -> Iterator[str]:
    wrong = [row for row in report.gradients if _is_wrong(row)]
    width = _width([report.loss, *wrong])
    yield f"{'Ratio to one rank, on the worst rank':<{width}}unpatched    patched"
    yield from _grouped([report.loss], width)
    yield from _grouped(wrong, width)
    for row in (report.grad_norm, *report.updates):
        yield from _grouped([row], width)

    counts, replicas = "", ""
    for run in ("unpatched", "patched"):
        found = [m for row in report.gradients if (m := getattr(row, run))]
        agree = "agree" if all(m.replicas_agree for m in found) else "DIFFER"
        counts += f"{sum(m.wrong_tensors for m in found) if found else '-':>9}  "
        replicas += f"{agree if found else '-':>9}  "
    total = sum(row.tensors for row in report.gradients)
    yield f"{f'wrong gradients, of {total}':<{width}}{counts}".rstrip()
    yield f"{'replicas':<{width}}{replicas}".rstrip()
    if crash := report.crash:
        fixed = f" Fixed by {', '.join(crash.fixed_by)}." if crash.fixed_by else ""
        yield from labelled("Crash", f"{crash.message}.{fixed}")


def _shares(report: Results) -> Iterator[str]:
    if not report.shares:
        return
    numbers = "".join(f"{n + 1:>8}" for n in range(len(report.shares[0].micro_batches)))
    yield f"{'Times that each micro-batch counts':<38}{numbers}  step before"
    for each in report.shares:
        cells = "".join(f"{_share(share):>8}" for share in each.micro_batches)
        before = "-" if each.step_before is None else _share(each.step_before)
        yield f"{f'{each.run}, step {each.step}':<38}{cells}{before:>13}"


def _share(share: float) -> str:
    return f"{round(share, 3) + 0.0:.3f}"  # adding zero takes the sign off -0.0


def _against(report: Results) -> Iterator[str]:
    if not (rows := report.against_transformers):
        return
    if wrong := [row for row in rows if _is_wrong(row)]:
        width = _width(wrong)
        yield f"{'Ratio to transformers, on one rank':<{width}}unpatched    patched"
        yield from _grouped(wrong, width)
    else:
        gradients = sum(row.tensors for row in rows) - 1
        yield f"On one rank, the loss and all {gradients} gradients match transformers."


def _uncovered(report: Results) -> Iterator[str]:
    if not (wrong := report.wrong_rows("patched")) or flag_for_one_ranks_updates(report):
        return
    yield "!!! NO PATCH THAT IS ON COVERS THIS !!!"
    causes = [row for row in wrong if row is not report.grad_norm] or wrong
    measures = [row.patched for row in causes if row.patched]
    if any(found.diagnosis == FORWARD_DIFFERS for found in measures):
        found = next(m for m in measures if m.diagnosis == FORWARD_DIFFERS)
        yield "The forward pass differs, so the gradients say nothing more."
    else:
        found = max(measures, key=lambda each: each.error)
    yield from labelled(
        "Worst",
        f"{found.tensor} on rank {found.rank}: {found.diagnosis}, ratio {found.ratio:.6f}, "
        f"relative error {found.error:.1e} against a tolerance of {found.tolerance:.1e}",
    )
    if layers := own_layers(report):
        yield from labelled("Your code", "; ".join(f"{k} has {v}" for k, v in layers.items()))
    if report.command:
        yield f"Repeat    {report.command}"


def _notes(report: Results) -> Iterator[str]:
    for warning in report.warnings:
        yield from labelled("Warning", warning)
    measures = (getattr(row, report.judged) for row in report.gradients)
    allowed = sorted(found.tolerance for found in measures if found)
    typical = allowed[len(allowed) // 2]
    yield from labelled("Allowed", f"a relative error of {typical:.1e}, for the median tensor")
    yield from labelled("Left out", "; ".join(report.left_out))
    if report.unjudged:
        yield from labelled("Unjudged", "; ".join(each.what for each in report.unjudged))


def _harms(report: Results) -> Iterator[str]:
    for fix in report.ignored_settings:
        yield from labelled("Setting", f"with {fix.patch}, {fix.diagnosis}")
    for harm, patches in harms(report).items():
        names = f" ({', '.join(patches)})" if patches else ""
        advice = f" If you have trained already: {harm.advice}." if harm.advice else ""
        yield from labelled("Harm", f"{harm.kind}{names}. {harm.effect}.{advice}")


def _verdict(report: Results) -> Iterator[str]:
    unpatched, patched = report.outcome("unpatched"), report.outcome("patched")
    wrong = report.wrong_rows("patched")
    if patched == "matches" and report.unjudged:
        summary = f"{'AFFECTED, AND ' * (unpatched != 'matches')}NOT JUDGED IN FULL"
    elif patched == "matches":
        summary = "NOT AFFECTED" if unpatched == "matches" else "AFFECTED, AND FIXED BY THE PATCHES"
    elif flag_for_one_ranks_updates(report):
        summary = "DEPENDS ON THE LAYOUT BY DESIGN"
    elif wrong and all(row in report.against_transformers for row in wrong):
        summary = "DIFFERS FROM TRANSFORMERS"
    else:
        summary = "BROKEN BY THE PATCHES" if unpatched == "matches" else "AFFECTED, AND NOT FIXED"
    so_far = "in what ran, " * bool(report.unjudged)
    yield f"{summary}: {so_far}the unpatched run {unpatched}, and the patched run {patched}."
    yield from what_next(next_step(report))
