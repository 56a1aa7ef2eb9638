"""Memory by counting allocations. A process's resident size would hide a small difference.

A step's peak is the tensors that live between steps, plus the most that it holds on top of them.
Python's own objects are left out.
"""

import gc
import itertools
import tracemalloc
from collections.abc import Callable

import torch

from mcore_gradfix.harness.output import silence


def tensor_allocations(step: Callable[[], object]) -> list[int]:
    """The bytes of each allocation in order, and of each release as a negative number."""
    # The profiler prints from C as it starts and stops.
    with silence(errors_too=True), torch.autograd.profiler.profile(profile_memory=True) as profiler:
        step()
    assert profiler.kineto_results is not None
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    return [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]


def peak_tensor_bytes(step: Callable[[], object]) -> int:
    """The tensors that live between steps, plus the most that `step` holds on top of them."""
    gc.collect()
    with torch._C.DisableTorchFunction():
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        storages = {s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in tensors)}
    gc.disable()  # or the peak would depend on when a collection happens to come
    try:
        return max(itertools.accumulate(tensor_allocations(step), initial=sum(storages.values())))
    finally:
        gc.enable()


def host_and_all_tensor_bytes(step: Callable[[], object]) -> int:
    """Python's and NumPy's peak, plus every tensor that is allocated, as if none were freed."""
    host: list[int] = []

    def traced() -> None:
        tracemalloc.start()
        step()
        host.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    return sum(max(0, size) for size in tensor_allocations(traced)) + host[0]
