"""Which cases apply to what is installed, and which of them can share a process."""

import difflib
from collections.abc import Sequence

from ..patches import discover
from ..patching.introspection import installed_version
from ..rigs.cases import Case
from ..rigs.catalogue import CASES
from ..rigs.suites import TRAINER

_BENEATH = ("transformer-engine", "peft", "transformers", "trl", "torch", "torch-npu", "mindspeed")


def cases_for(patches: Sequence[str]) -> list[Case]:
    """Of these patches, or of all if none is named."""
    packages = {patch.name: patch.package for patch in discover()}
    for name in (name for name in patches if name not in packages):
        close = difflib.get_close_matches(name, packages, 1)
        hint = f"did you mean {close[0]}?" if close else "`mcore-gradfix status` lists them"
        raise ValueError(f"there is no patch {name!r:.80}; {hint}")
    asked = (case for case in CASES if case.patch in (patches or packages))
    return [c for c in asked if all(map(installed_version, (packages[c.patch], *_needed_by(c))))]


def _needed_by(case: Case) -> tuple[str, ...]:
    if case.suite is TRAINER:  # TRL is the package of the few patches that need it
        return "transformers", "accelerate"
    on_megatron = case.suite.is_on_megatron and case.suite.packages
    return (*case.suite.packages, *(["megatron-core"] if on_megatron else []))


def by_process(cases: Sequence[Case]) -> list[list[Case]]:
    """Those that import the same frameworks go together. The longest lists come first."""
    groups: dict[tuple[str, ...], list[Case]] = {}
    for case in cases:
        groups.setdefault(case.suite.preload, []).append(case)
    return sorted(groups.values(), key=lambda group: -sum(c.layout.world_size for c in group))


def versions(cases: Sequence[Case]) -> dict[str, str]:
    names = ("mcore-gradfix", *(name for case in cases for name in _needed_by(case)), *_BENEATH)
    return {name: version for name in names if (version := installed_version(name))}
