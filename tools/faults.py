"""The blocks of `docs/faults.md`, from the patches' declarations and the saved results."""

import functools
import itertools
import math
import re
import sys
from collections.abc import Iterator

from packaging.version import Version

from benchmarks.correctness.saved import every_pair
from benchmarks.markdown import table
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import Harm, Patch
from mcore_gradfix.rigs.cases import Values

from .docs import anchor

_TRAINERS = {
    "ms-swift with Megatron": ("ms-swift", "mcore-bridge"),
    "Megatron-Bridge, verl and NeMo": ("megatron-bridge", "verl"),
    "Any job on Megatron": ("megatron-core", "transformer-engine", "peft"),
    "Trainer and TRL": ("transformers", "trl"),
    "DeepSpeed": ("deepspeed",),
    "XTuner": ("xtuner",),
}
_QUANTITIES = {"gradient": "the worst gradient", "norm": "the norm", "loss": "the loss"}


def contents() -> str:
    return "\n".join(f"- [{trainer}](#{anchor(trainer)})" for trainer in _TRAINERS)


def harms() -> str:
    return table(("Kind", "What it did to the run"), ((each.kind, each.effect) for each in Harm))


def entries() -> str:
    if unplaced := {patch.package for patch in discover()}.difference(*_TRAINERS.values()):
        raise LookupError(f"{__name__} has no trainer for {', '.join(unplaced)}")
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    worst_first = sorted(discover(), key=lambda p: (min(map([*Harm].index, p.harms)), p.name))
    newest_first = sorted(worst_first, key=lambda p: Version(p.affected.last), reverse=True)
    for trainer, packages in _TRAINERS.items():
        yield f"## {trainer}"
        for package in packages:
            own = (patch for patch in newest_first if patch.package == package)
            for last, patches in itertools.groupby(own, lambda patch: patch.affected.last):
                yield f"### {package} up to {last}"
                yield from map(_entry, patches)


def _entry(patch: Patch) -> str:
    releases = " to ".join(dict.fromkeys((patch.affected.first, patch.affected.last)))
    kinds = (f"{harm.kind} {when}".strip() for harm, when in patch.harms.items())
    advice = dict.fromkeys(harm.advice for harm in patch.harms if harm.advice)
    links = (f"[{url.split('/')[4]} #{url.split('/')[-1]}]({url})" for url in patch.upstream)
    facts = {
        "Who is hit": f"{_with_code(patch.trigger)}. Releases {releases}",
        "How bad": ". ".join(filter(None, (*kinds, _sizes().get(patch.name, (0, ""))[1]))),
        "A run that had it": ". Or else: ".join(advice),
        "Upstream": ", ".join(links) or "We know of no report",
    }
    lines = "\n".join(f"- **{label}:** {text}." for label, text in facts.items() if text)
    how = "The patch, which is [opt-in](usage.md#options)" if patch.opt_in else "The patch"
    return (
        f"#### `{patch.name}`\n\n{_with_code(patch.fault)}.\n\n{lines}\n\n{how}: {_remedy(patch)}"
    )


def _remedy(patch: Patch) -> str:
    (docstring,) = (
        (module.__doc__ or "").strip()
        for name, module in sys.modules.items()
        if name.startswith("mcore_gradfix.patches.")
        and getattr(vars(module).get("PATCH"), "name", None) == patch.name
    )
    return docstring


@functools.cache
def _sizes() -> dict[str, tuple[float, str]]:
    """For each patch, the largest error without it, and that in words."""
    found: dict[str, tuple[float, str]] = {}
    for pair in (pair for pair in every_pair() if not pair.tp):
        for name in (name for name in pair.off.quantities if pair.off.is_off(name)):
            what = "the result" if isinstance(pair.case.wrong, Values) else _QUANTITIES[name]
            if math.isfinite(error := pair.off.error(name)):
                size = error, f"In our test, {what} is {_how_far(pair.off.ratio(name), error)}"
                found[pair.case.patch] = max(found.get(pair.case.patch, size), size)
    return found


def _how_far(ratio: float, error: float) -> str:
    if error > 10:
        return "over ten times too large"
    if math.isclose(abs(ratio - 1), error, rel_tol=0.01) and error > 0.1:
        return f"{ratio:.2g} times its size" if ratio >= 0.01 else "all but lost"
    return f"off by {float(f'{100 * error:.2g}'):g}%"


def _with_code(text: str) -> str:
    return re.sub(
        r"`[^`]*`|(\w+\(\w+=\.\.\.\)|\w+_\w+)", lambda m: f"`{m[1]}`" if m[1] else m[0], text
    )
