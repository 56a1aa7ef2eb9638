"""The tables of `docs/affected.md`: by trainer, and the worst faults first."""

import functools

from benchmarks.correctness.saved import every_pair
from benchmarks.markdown import table
from mcore_gradfix.patches import discover
from mcore_gradfix.patching import Harm, Patch

from .patch_index import link_to, releases_of, with_code

_SECTIONS = {
    "ms-swift with Megatron": ("ms-swift", "mcore-bridge"),
    "Megatron-Bridge, verl and NeMo": ("megatron-bridge", "verl"),
    "Any job on Megatron": ("megatron-core", "transformer-engine", "peft"),
    "Trainer and TRL": ("transformers", "trl"),
    "DeepSpeed": ("deepspeed",),
    "XTuner": ("xtuner",),
}
_HEADER = ("Your job has", "And this release", "Harm", "Error", "Patch")


def tables() -> str:
    patches = sorted(discover(), key=lambda p: ([*Harm].index(_harm(p)), -_error(p), p.name))
    if unplaced := {p.package for p in patches}.difference(*_SECTIONS.values()):
        raise LookupError(f"{__name__} has no section for {', '.join(unplaced)}")
    return "\n\n".join(
        f"## {title}\n\n{table(_HEADER, (_row(p) for p in patches if p.package in packages))}"
        for title, packages in _SECTIONS.items()
    )


def _row(patch: Patch) -> tuple[str, ...]:
    error = _error(patch)
    size = f"{float(f'{100 * error:.2g}'):,g}%" if error else ""
    release = f"{patch.package} {releases_of(patch)}"
    return with_code(patch.trigger), release, _harm(patch).kind, size, link_to(patch, "patches.md")


def _harm(patch: Patch) -> Harm:
    return min(patch.harms, key=[*Harm].index)


def _error(patch: Patch) -> float:
    return _largest_errors().get(patch.name, 0.0)


@functools.cache
def _largest_errors() -> dict[str, float]:
    largest: dict[str, float] = {}
    for pair in (pair for pair in every_pair() if not pair.tp):
        errors = (pair.off.error(name) for name in pair.off.quantities if pair.off.is_off(name))
        finite = (error for error in errors if error < float("inf"))
        largest[pair.case.patch] = max([largest.get(pair.case.patch, 0.0), *finite])
    return largest
