"""The collectives of one step, counted as torch dispatches them. Load cannot change the count.

Calls on a group of one rank are left out. An average in place of a sum is not an extra call.
"""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PASS_IT_ON = (
    "torch.",
    "contextlib",
    "typing_extensions",
    "mcore_gradfix.cpu.",
    "deepspeed.comm.",
    __name__,
)
_SENT = ("input_tensors", "input_tensor", "input_list", "inputs", "input", "tensors")
_OPERATIONS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}

Tally = dict[tuple[str, str], tuple[int, int]]
"""The number of calls and the bytes that this rank puts in, by kind and calling function."""


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tally: Tally = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self._count(func, args)
        return func(*args, **kwargs or {})

    def _count(self, func: Any, args: Any) -> None:
        given = {each.name: arg for each, arg in zip(func._schema.arguments, args, strict=False)}
        if dist.ProcessGroup.unbox(given["process_group"]).size() == 1:
            return  # nothing leaves the rank
        kind = func._opname.strip("_").removesuffix("_base")
        if "reduce_op" in given:
            kind += f" {_OPERATIONS[given['reduce_op'].op()]}"
        sent = tree_leaves(next((given[name] for name in _SENT if name in given), []))
        key = kind, _caller()
        calls, size = self.tally.get(key, (0, 0))
        with torch._C.DisableTorchFunction():
            self.tally[key] = calls + 1, size + sum(tensor.nbytes for tensor in sent)


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals["__name__"].startswith(_PASS_IT_ON):
        frame = frame.f_back
    assert frame is not None
    return f"{frame.f_globals['__name__'].rpartition('.')[2]}.{frame.f_code.co_name}"


def count(step: Callable[[], object]) -> Tally:
    counting = _Counting()
    with counting:
        step()
    return counting.tally


def side_by_side(unpatched: Tally, patched: Tally) -> Iterable[dict[str, Any]]:
    for key in sorted(unpatched.keys() | patched.keys()):
        before, after = unpatched.get(key, (0, 0)), patched.get(key, (0, 0))
        calls, size = zip(before, after, strict=True)
        yield {"kind": key[0], "caller": key[1], "calls": calls, "bytes": size}
