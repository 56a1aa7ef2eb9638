"""Undo `torch.nn.utils.clip_grad_norm_` in the fingerprints.

Clipping hides a factor on all the gradients, and spreads one tensor's fault over the others. Its
factor is read off each gradient: asking a DTensor for the norm would start a collective.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..frameworks.pytorch import is_distributed_shard, local
from ..patching import Context, Hook, target
from ..patching.declaration import service
from ..patching.installation import Installation

_PUBLIC, _MODULE = "torch.nn.utils", "torch.nn.utils.clip_grad"
# From torch 2.6 on. Scripts may have imported the function that calls it by name, before us.
_HELPER = "_clip_grads_with_norm_"


class Clipping:
    """`passes` counts the job's forward passes."""

    def __init__(self, guarded: Callable[..., Any], passes: Callable[[], int]) -> None:
        self.factors: dict[int, Tensor] = {}
        """By a parameter's id, since its last update."""
        self._guarded, self._passes, self._clipped_after = guarded, passes, 0
        self._norm: tuple[Any, float] | None = None
        names = (_HELPER, _HELPER[1:]) if target(_MODULE, _HELPER) else ("clip_grad_norm_",) * 2
        hooks = Hook(_MODULE, names[0], self._on_clip), Hook(_PUBLIC, names[1], self._on_clip)
        self._installation = Installation(service("record", hooks=hooks))
        self._installation.turn_on()

    def close(self) -> None:
        self._installation.turn_off()

    def _on_clip(
        self, _: Context, wrapped: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any
    ) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        before = self._guarded(_largest)(parameters)
        result = wrapped(parameters, max_norm, *args, **kwargs)
        norm = kwargs.get("total_norm", args[0] if args else None) if result is None else result
        self._guarded(self._note)(parameters, before, norm, max_norm)
        return result

    def _note(
        self, parameters: list[Any], before: dict[int, Tensor], norm: Any, limit: Any
    ) -> None:
        if self._passes() != self._clipped_after:  # the job has left out that update, as for a NaN
            self._clipped_after, self._norm = self._passes(), None
            for parameter in parameters:
                self.factors.pop(id(parameter), None)
        for key, after in _largest(parameters).items():
            factor = torch.where(after > 0, after / before[key], 1.0)
            self.factors[key] = factor * self.factors.get(key, 1.0)
        self._norm = self._norm or (norm, float(limit))

    def take_norm(self, updated: Iterable[int]) -> float | None:
        """As the job computed it. These parameters' factors are forgotten."""
        factors = [self.factors.pop(key) for key in updated if key in self.factors]
        if not factors or self._norm is None:
            return None
        (norm, limit), self._norm = self._norm, None
        if not is_distributed_shard(norm):
            return float(local(norm))
        # This rank has only its own share, but the factor tells, if there was one.
        factor = min(map(float, factors))
        return limit / factor if factor < 1 else None


def _largest(parameters: list[Any]) -> dict[int, Tensor]:
    grads = {id(p): local(p.grad).detach() for p in parameters if p.grad is not None}
    real = {k: torch.view_as_real(g) if g.is_complex() else g for k, g in grads.items()}
    bounds = {key: torch.stack(grad.aminmax()) for key, grad in real.items() if grad.numel()}
    return {key: pair.abs().max().float() for key, pair in bounds.items()}
