"""Plant each fault in each real gradient of a run, and keep the fingerprints that it would get."""

import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mcore_gradfix.patching.framework import LocalParameter
from mcore_gradfix.record.file import Part
from mcore_gradfix.record.fingerprint import Addressed, addressed, fingerprint

from .jobs import BOTH, SAMPLES, STEPS, Job

LOST, LATE = "a lost micro-batch", "factor 1.5 from step 2"


class Fault(NamedTuple):
    kind: str
    step: int
    parts: list[Part]
    """One for each rank."""
    factor: float | None
    error: float
    """Their true sizes. No bound can excuse an infinite error."""


class _Planter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._addresses: dict[str, Addressed] = {}
        self._so_far: dict[tuple[str, int], Tensor] = {}
        self._faults: dict[str, list[Fault]] = {}

    def __call__(self, model: nn.Module, step: int, micro_batch: int) -> None:
        trained = {name: each for name, each in model.named_parameters() if each.grad is not None}
        for name, parameter in trained.items():
            assert parameter.grad is not None
            if name not in self._addresses:
                self._addresses[name] = addressed(LocalParameter(name, parameter))
            if micro_batch in (1, SAMPLES // 2):
                self._so_far[name, micro_batch] = parameter.grad.clone()
            elif micro_batch == SAMPLES and parameter.grad.any():
                faults = self._faults.setdefault(name, [])
                faults += self._planted(name, parameter, parameter.grad.float(), step, not faults)
        if (step, micro_batch) == (STEPS, SAMPLES):
            self._path.write_bytes(pickle.dumps(self._faults))

    def _planted(
        self, name: str, weights: Tensor, grad: Tensor, step: int, is_first: bool
    ) -> Iterator[Fault]:
        def fault(
            kind: str, *wrong: Tensor, factor: float | None = None, clipped_by: float | None = None
        ) -> Fault:
            held = (LocalParameter(name, weights, True, each.to(weights.dtype)) for each in wrong)
            parts = [fingerprint(each, self._addresses[name]) for each in held]
            is_bounded = len(wrong) == 1 and wrong[0].any() and factor != -1 and not clipped_by
            error = float((wrong[0] - grad).norm() / grad.norm()) if is_bounded else math.inf
            parts[0] = parts[0]._replace(clipped_by=clipped_by)
            return Fault(kind, step, parts, factor if is_bounded else None, error)

        yield fault(LOST, grad - self._so_far[name, 1])
        if step == STEPS:
            yield fault(LATE, 1.5 * grad, factor=1.5)
        if not is_first:
            return
        for factor in (1.1, 2.0):
            yield fault(f"factor {factor:g}", factor * grad, factor=factor)
        yield fault("sign", -grad, factor=-1)
        noise = torch.randn(grad.shape, generator=torch.Generator().manual_seed(step))
        for size in (0.3, 1.0):
            yield fault(f"noise of {size:.0%}", grad + size * noise * grad.norm() / noise.norm())
        yield fault("zero", 0 * grad)
        half = self._so_far[name, SAMPLES // 2].float()
        yield fault("no sync", 2 * half, 2 * (grad - half))
        yield fault("clipping of its own", grad, clipped_by=1e-4)


def planted(job: Job, root: Path) -> tuple[Path, dict[str, list[Fault]]]:
    """A sound recording, and by tensor the faults that can take the place of its parts."""
    path = job.folder(root, BOTH) / "faults.pickle"
    folder = job.record(root, BOTH, _Planter(path))
    return folder, pickle.loads(path.read_bytes())
