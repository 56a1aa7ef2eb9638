"""What a recording says of its job: the layout, the versions and the patches."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..patching import Patch, PatchStatus, State
from ..patching.framework import Axis, Framework
from ..patching.introspection import installed_version
from ..patching.variables import is_on_cpu
from .file import Header

Survey = Callable[[], Iterable[tuple[Patch, PatchStatus]]]

# Of a job with no framework. Those of the frameworks are stated between the two.
_BENEATH = {"mcore-gradfix": "mcore_gradfix", "torch": "torch", "torch-npu": "torch_npu"}
_ON_TOP = {"peft": "peft"}


class JobShape(NamedTuple):
    framework: str
    axes: Mapping[str, Axis]
    modes: Iterable[str] = ()


def place_in_the_job() -> Axis:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return Axis(dist.get_world_size(), dist.get_rank())
    return Axis(1, 0)


def versions_in_use(frameworks: Iterable[Framework]) -> dict[str, str]:
    packages = dict(_BENEATH)
    for each in frameworks:
        packages |= {**each.packages, **each.related_packages}
    imported = (name for name, module in (packages | _ON_TOP).items() if sys.modules.get(module))
    return {name: version for name in imported if (version := installed_version(name))}


def header_of(job: JobShape, survey: Survey, warnings: Iterable[str], **fields: Any) -> Header:
    world = place_in_the_job()
    patches = [*survey()]
    in_force = [found.name for _, found in patches if found.state is State.ACTIVE]
    if in_force and os.environ.get("MCORE_GRADFIX") == "0":
        warnings = [*warnings, "it was to run unpatched, but its script turned patches on"]
    return Header(
        rank=world.place,
        world_size=world.size,
        framework=job.framework,
        axes={name: axis for name, axis in job.axes.items() if axis.size > 1},
        modes=[*job.modes],
        patches=in_force,
        acted=[found.name for _, found in patches if found.acts],
        missing=[
            found.name
            for patch, found in patches
            if found.state is State.OFF
            and found.known_affected
            and patch.required_modules <= sys.modules.keys()
        ],
        warnings=[*warnings, *(f"{f.name}: {text}" for _, f in patches for text in f.warnings)],
        is_on_cpu=is_on_cpu(),
        **fields,
    )
