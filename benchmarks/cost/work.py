"""What one step asks of the host and the device, by count. Load cannot change these figures.

Python calls leave out those of the CPU stack, and torch's operators leave out views. The patches
add two kinds of host read: MTP's, of a constant that autograd keeps on the host, and that of a
packed batch's lengths, which `moe_packed_padding` makes only where they are on the CPU.
"""

import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_EMULATION = "mcore_gradfix.cpu."
# Each makes the host wait, if its tensor is on a GPU. On the CPU, the methods dispatch nothing.
_READING_OPERATORS = ("_local_scalar_dense", "nonzero")
_READING_METHODS = ("tolist", "numpy", "cpu")


class _Operators(TorchDispatchMode):
    def __init__(self, tally: Counter[str]) -> None:
        super().__init__()
        self._tally = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tally["operators"] += not func.is_view
        self._tally["reads"] += func._opname in _READING_OPERATORS
        return func(*args, **kwargs or {})


def count(step: Callable[[], object]) -> dict[str, int]:
    """It takes two steps, since counting operators makes calls of its own."""
    tally = Counter(calls=0, operators=0, reads=0)

    def on_event(frame: FrameType, event: str, callee: Any) -> None:
        if event in ("call", "c_call") and not _is_emulation(frame):
            tally["calls"] += 1
            if event == "c_call" and callee.__name__ in _READING_METHODS:
                tally["reads"] += isinstance(callee.__self__, Tensor)

    with _Operators(tally):
        step()
    sys.setprofile(on_event)
    try:
        step()
    finally:
        sys.setprofile(None)
    return dict(tally)


def _is_emulation(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_EMULATION)
