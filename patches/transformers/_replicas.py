"""Learn from a step which replicated weights get only a part of their gradient on a rank."""

import contextlib
import enum
import functools
from typing import Any

from mcore_gradfix.frameworks.pytorch import local

_BINS = 64
_APART = 0.05
"""Of a gradient's norm. Replicas differ far less, even with kernels that add in any order."""


class Replica(enum.Enum):
    WHOLE = "Each rank has the whole gradient, by itself or by upstream's doing"
    PARTIAL = "The sum over TP is the gradient"
    ASTRAY = "The ranks got different gradients, and neither they nor their sum add up to those"


def _folded(gradient: Any) -> Any:
    """A few sums, which are about as far from another gradient's as the gradients are."""
    import torch

    flat = gradient.detach().to_dense().flatten()
    whole = len(flat) - len(flat) % _BINS
    sums = flat[:whole].view(-1, _BINS).sum(0, dtype=torch.float32)
    sums[: len(flat) - whole] += flat[whole:]
    return torch.cat([sums, torch.linalg.vector_norm(flat, dtype=torch.float32)[None]])


class Watch:
    """Over one step. It adds up what autograd gives each parameter, before anyone reduces that."""

    def __init__(self, model: Any, names: list[str], device: Any) -> None:
        import torch

        self._model, self._names = model, names
        self._given = torch.zeros(len(names), _BINS + 1, device=device)
        self._hooks, self._hooked = contextlib.ExitStack(), set[int]()
        for row, name in enumerate(names):
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            # FSDP has other parameters in a pass. A parent may use the weight without its owner.
            for module in {owner, model.get_submodule(path.rpartition(".")[0])}:
                hook = functools.partial(self._hook, row, owner, leaf)
                self._hooks.enter_context(module.register_forward_pre_hook(hook))

    def _hook(self, row: int, owner: Any, leaf: str, *_: Any) -> None:
        def add(gradient: Any) -> None:
            self._given[row] += _folded(local(gradient)).to(self._given)

        if id(parameter := getattr(owner, leaf)) not in self._hooked and parameter.requires_grad:
            self._hooked.add(id(parameter))
            self._hooks.enter_context(parameter.register_hook(add))

    def judge(self, group: Any) -> dict[str, tuple[Replica, float]]:
        """With how far the ranks are apart. All ranks find the same. It leaves out those whose
        gradient is zero or has overflowed."""
        import torch
        import torch.distributed as dist

        self._hooks.close()
        held = torch.zeros_like(self._given)
        for row, name in enumerate(self._names):
            if (gradient := self._model.get_parameter(name).grad) is not None:
                whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
                held[row] = _folded(whole)
        first = self._given.clone()
        dist.broadcast(first, dist.get_global_rank(group, 0), group=group)
        own = torch.stack([self._given, held, self._given - first])
        dist.all_gather(ranks := [own.clone() for _ in range(dist.get_world_size())], own)
        given, held, from_first = torch.stack(ranks).cpu().unbind(1)
        replicas = len(ranks) // group.size()
        right, size = given[..., :-1].sum(0) / replicas, given[..., -1].amax(0)
        apart = from_first[..., :-1].norm(dim=-1).amax(0) / size
        as_held = (held[..., :-1] - right).norm(dim=-1).amax(0) / size
        as_summed = (held[..., :-1].sum(0) / replicas - right).norm(dim=-1) / size
        found = {}
        for row, name in enumerate(self._names):
            if (apart[row] + as_held[row]).isfinite():
                is_whole = apart[row] < _APART or as_held[row] < min(_APART, as_summed[row])
                otherwise = Replica.PARTIAL if as_summed[row] < _APART else Replica.ASTRAY
                found[name] = Replica.WHOLE if is_whole else otherwise, float(apart[row])
        return found
