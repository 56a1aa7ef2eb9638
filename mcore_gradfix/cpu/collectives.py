"""What the frameworks expect of NCCL and gloo lacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor


def install() -> None:
    _allow_uneven_parts()
    _allow_waiting_twice()
    _allow_any_shape()
    _allow_premultiplied_sums()


def _allow_uneven_parts() -> None:
    """Experts under ETP gather and scatter parts of different sizes."""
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


def _allow_any_shape() -> None:
    """NCCL only counts the elements. KTO gathers a scalar."""
    gather = dist.all_gather_into_tensor

    @functools.wraps(gather)
    def gather_any(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if output_tensor.is_contiguous() and input_tensor.is_contiguous():
            output_tensor, input_tensor = output_tensor.view(-1), input_tensor.view(-1)
        return gather(output_tensor, input_tensor, *args, **kwargs)

    vars(dist).update(all_gather_into_tensor=gather_any)


class _Factor(float):
    """Stands for NCCL's `PREMUL_SUM`, with which Megatron-FSDP averages."""


def _allow_premultiplied_sums() -> None:
    all_reduce, reduce_scatter, add = dist.all_reduce, dist.reduce_scatter_tensor, dist.ReduceOp.SUM

    @functools.wraps(all_reduce)
    def any_all_reduce(tensor: Tensor, op: Any = add, *args: Any, **kwargs: Any) -> Any:
        if isinstance(op, _Factor):
            tensor, op = tensor.mul_(op), add
        return all_reduce(tensor, op, *args, **kwargs)

    @functools.wraps(reduce_scatter)
    def any_reduce_scatter(
        output: Tensor, input: Tensor, op: Any = add, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(op, _Factor):
            input, op = input * op, add
        return reduce_scatter(output, input, op, *args, **kwargs)

    vars(dist).update(all_reduce=any_all_reduce, reduce_scatter_tensor=any_reduce_scatter)
    vars(dist).update(_make_nccl_premul_sum=_Factor)


def _are_even(parts: Sequence[Tensor]) -> bool:
    return len({part.shape for part in parts}) == 1


def _allow_waiting_twice() -> None:
    """Ring attention waits again for a finished transfer, and gloo would wait for another one."""
    transfers = {name: _waited_once(getattr(dist, name)) for name in ("isend", "irecv")}
    for namespace in (dist, dist.distributed_c10d):  # `P2POp` compares with the second
        vars(namespace).update(transfers)


def _waited_once(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def start_transfer(*args: Any, **kwargs: Any) -> Any:
        work = start(*args, **kwargs)
        return None if work is None else _Transfer(work)

    return start_transfer


class _Transfer:
    def __init__(self, work: Any) -> None:
        self._work, self._done = work, False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        self._done = self._done or self._work.wait(*args, **kwargs)
        return self._done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
