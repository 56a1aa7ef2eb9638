"""Count the calls by which a patch would make the host wait for a device."""

import contextlib
import sys
from collections import Counter

import torch

from tests.two_devices import is_on_host

HELPERS = ("mcore_bridge.utils", "megatron.core.ssm")
TO_THE_HOST = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


def blocks(func, args, kwargs):
    """Whether this call would make the host wait on a GPU."""
    name = getattr(func, "__name__", "")
    if name == "tolist" and (args[0].dtype, args[0].dim()) == (torch.float64, 0):
        return False  # a Python number, which autograd keeps on the host
    if name in TO_THE_HOST and is_on_host(args[0]):
        return False
    keys = args[1] if name == "__getitem__" else ()
    slices = [k for k in (keys if isinstance(keys, tuple | list) else [keys]) if type(k) is slice]
    return (
        name in TO_THE_HOST
        or (name == "tensor" and "device" in (kwargs or ()))
        or any(torch.is_tensor(each.start) or torch.is_tensor(each.stop) for each in slices)
    )


@contextlib.contextmanager
def counting_syncs(on_sync=None):
    """In our code, or in a helper that it called. The CPU device sees every call into torch."""
    found = Counter()

    def on_call(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__torch_function__":
            given, caller = frame.f_locals, frame.f_back
            while caller.f_globals["__name__"].startswith(HELPERS):
                caller = caller.f_back
            module = caller.f_globals["__name__"]
            if module.startswith("mcore_gradfix.patches.") and blocks(
                given["func"], given["args"], given["kwargs"]
            ):
                found[module, given["func"].__name__] += 1
                if on_sync:
                    on_sync(found)

    sys.setprofile(on_call)
    try:
        yield found
    finally:
        sys.setprofile(None)
