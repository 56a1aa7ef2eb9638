"""The devices that the ranks will run on."""

import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

from ..harness import accelerator
from ..harness.output import silence


@dataclass(frozen=True)
class Machine:
    device: str
    names: tuple[str, ...] = ()
    """Of each accelerator."""
    cores: int = 1

    def __str__(self) -> str:
        if self.device == "cpu":
            return f"CPU ranks on {self.cores} cores ({platform.machine()}), emulated kernels, gloo"
        kinds = (f"{self.names.count(name)} x {name}" for name in dict.fromkeys(self.names))
        backend = "NCCL" if self.device == "cuda" else "HCCL"
        return f"{', '.join(kinds)}, real kernels, {backend}"

    def lacks(self, ranks: int) -> str | None:
        if self.device == "cpu" or ranks <= len(self.names):
            return None
        return f"needs {ranks} devices, not {len(self.names)}; --device cpu runs it"


def find(device: str | None) -> Machine:
    """Without a `device`, the accelerators if there are any."""
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return Machine("cpu", cores=cores)
    # Elsewhere, since this process forks, and CPU ranks need torch to be imported their way.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as elsewhere:
        for kind in [device] if device else accelerator.DEVICES[1:]:
            if names := elsewhere.submit(_names, kind).result():
                return Machine(kind, tuple(names), cores)
    if device:
        raise ValueError(accelerator.none_of(device))
    return Machine("cpu", cores=cores)


def _names(device: str) -> list[str]:
    with silence(errors_too=False):
        return accelerator.names(device)
