"""NCCL gathers and scatters parts of different sizes, as experts under ETP need. gloo does not."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor


def install() -> None:
    all_gather, reduce_scatter = dist.all_gather, dist.reduce_scatter

    def any_all_gather(parts: list[Tensor], own: Tensor, group: Any = None, **options: Any) -> Any:
        if _are_even(parts) or options.get("async_op"):
            return all_gather(parts, own, group, **options)
        parts[dist.get_rank(group)].copy_(own)
        for source, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=source)
        return None

    def any_reduce_scatter(
        own: Tensor,
        parts: list[Tensor],
        op: Any = dist.ReduceOp.SUM,
        group: Any = None,
        **options: Any,
    ) -> Any:
        if _are_even(parts) or options.get("async_op"):
            return reduce_scatter(own, parts, op, group, **options)
        reduced = [part.clone() for part in parts]
        for part in reduced:
            dist.all_reduce(part, op, group)
        own.copy_(reduced[dist.get_rank(group)])
        return None

    vars(dist).update(all_gather=any_all_gather, reduce_scatter=any_reduce_scatter)


def _are_even(parts: Sequence[Tensor]) -> bool:
    return len({part.shape for part in parts}) == 1
