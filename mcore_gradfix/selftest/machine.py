"""The devices that the ranks will run on."""

import os
import platform
from dataclasses import dataclass

from ..harness import accelerator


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

    def device_for(self, ranks: int) -> str:
        return self.device if ranks <= len(self.names) else "cpu"


def find(device: str | None) -> Machine:
    """Without a `device`, the accelerators if there are any."""
    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return Machine("cpu", cores=cores)
    for kind in [device] if device else accelerator.DEVICES[1:]:
        if names := accelerator.names(kind):
            return Machine(kind, tuple(names), cores)
    if device:
        raise ValueError(accelerator.none_of(device))
    return Machine("cpu", cores=cores)
