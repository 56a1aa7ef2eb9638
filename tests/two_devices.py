"""A stand-in for a GPU that keeps host and device memory apart, as CUDA and NCCL do.

Both are CPU memory. The device goes by `cpu:0`, and a storage on the host carries a mark.
"""

import functools
import gc
import io
import os
import sys
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mcore_gradfix import cpu
from mcore_gradfix.harness import accelerator

DEVICE = torch.device("cpu", 0)
_TAKE_EITHER = {
    *("copy_", "__get__", "__set__", "_has_compatible_shallow_copy_type", "backward", "grad"),
    *("view_as", "expand_as", "reshape_as", "_foreach_copy_", "unflatten_dense_tensors"),
    "_nested_view_from_jagged",  # torch keeps the samples' lengths on the host
}
_INDEX = {"__getitem__", "__setitem__"}
_PASS_ON = ("torch.", "typing_extensions", "mcore_gradfix.cpu.collectives", __name__)


def emulate(set_attribute, count=8):
    """The harness takes the path of `--device cuda`, but forks its ranks."""

    def run_ranks(work, world_size, timeout, device="cpu", **_):
        if device == "cpu":
            return cpu.run_ranks(work, world_size, idle=10)
        return cpu.run_ranks(lambda: _apart(work), world_size, idle=10)

    set_attribute(accelerator, "run_ranks", run_ranks)
    set_attribute(accelerator, "names", lambda _: ["emulated"] * count)
    used = SimpleNamespace(device="cuda", modules=(), count=count, forks=False)
    set_attribute(accelerator, "_used", used)


def _apart(work):
    gc.unfreeze()
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor):
            _mark(each)
    gc.freeze()
    if module := sys.modules.get("deepspeed.accelerator.cpu_accelerator"):
        for name in ("device_name", "current_device_name", "current_device"):
            setattr(module.CPU_Accelerator, name, _name_of_the_device)
        on_it = functools.partial(torch.tensor, dtype=torch.float, device=DEVICE)
        module.CPU_Accelerator.FloatTensor = property(lambda _: on_it)
    if module := sys.modules.get("torch.distributed.fsdp._fully_shard._fully_shard"):
        module._get_device_from_mesh = lambda _: DEVICE  # the CPU stack's meshes say "cpu"
    if module := sys.modules.get("accelerate.state"):
        module.PartialState.set_device = lambda state: setattr(state, "device", DEVICE)
        module.PartialState.default_device = DEVICE
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    for name, module in [*sys.modules.items()]:
        if name.startswith("swift.") and "get_current_device" in vars(module):
            module.get_current_device = lambda: DEVICE
    run_backward, save, load = torch.autograd._engine_run_backward, torch.save, torch.load

    def backward(*args, **kwargs):
        with _Apart():
            return run_backward(*args, **kwargs)

    def unobserved_save(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return save(*args, **kwargs)

    def load_to_the_host(file, *args, **kwargs):
        """Pickle brings each storage of the work this way."""
        found = load(file, *args, **kwargs)
        if isinstance(file, io.BytesIO) and isinstance(found, torch.TypedStorage):
            found._untyped_storage.is_on_host = True
        return found

    torch.autograd._engine_run_backward = backward
    torch.save, torch.load = unobserved_save, load_to_the_host
    with _Apart():
        return work()


def _name_of_the_device(*_):
    return "cpu" if "mesh" in sys._getframe(1).f_code.co_name else str(DEVICE)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        is_plain = tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")
        return tensor.untyped_storage() if is_plain else None


def _mark(tensor):
    if (storage := _storage(tensor)) is not None:
        storage.is_on_host = True


def is_on_host(tensor):
    return getattr(_storage(tensor), "is_on_host", False)


def _tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _means_the_host(place):
    """`None` for what names no device."""
    if isinstance(place, torch.Tensor):
        return is_on_host(place)
    if type(place) is int or isinstance(place, str | torch.device):
        return None if str(place) == "meta" else str(place) == "cpu"
    return None


def _picks_its_device():
    """A kernel of the CPU stack, or one of torch's collectives of Python objects."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(_PASS_ON):
        if "object" in frame.f_code.co_name:
            return True
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("mcore_gradfix.cpu.")


class _Apart(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is torch.Tensor.device:
            found = func(*args)
            return DEVICE if found.type == "cpu" and not is_on_host(args[0]) else found
        if name == "__get__" and func.__self__ is torch.Tensor.is_cpu:
            is_a_python_number = args[0].dtype is torch.float64 and not args[0].dim()
            return is_on_host(args[0]) or is_a_python_number
        if name == "__get__" and func.__self__ is torch.Tensor.is_cuda:
            return not is_on_host(args[0]) and func(*args)
        if name == "device" and args[:1] == (str(DEVICE),):
            return DEVICE  # whatever index comes with it
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)

        to_host = _means_the_host(kwargs.get("device"))
        if to_host is not None:
            kwargs["device"] = "cpu"
        if name in ("cpu", "cuda"):
            to_host, func, args, kwargs = name == "cpu", torch.Tensor.cpu, args[:1], {}
        elif name in ("to", "type_as") and len(args) > 1 and to_host is None:
            to_host = _means_the_host(args[1])
            if to_host is not None and not isinstance(args[1], torch.Tensor):
                args = (args[0], "cpu", *args[2:])

        given = _tensors((args, kwargs))
        hosts = [each for each in given if is_on_host(each)]
        if hosts and to_host is None:
            _refuse_mixing(func, name, args, given, hosts)
        elif name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert a device's tensor to numpy")
        result = func(*args, **kwargs)

        if to_host is not None and given and isinstance(result, torch.Tensor):
            if _storage(result) is _storage(given[0]) and to_host != is_on_host(result):
                result = result.clone()
        elif name in _INDEX:
            to_host = is_on_host(args[0])
        elif name == "grad":
            to_host = all(map(is_on_host, _tensors(args[1])))
        elif to_host is None and (given or not _picks_its_device()):
            to_host = len(hosts) == len(given)
        for each in _tensors(result) if to_host else ():
            _mark(each)
        return result


def _refuse_mixing(func, name, args, given, hosts):
    if name in _TAKE_EITHER or _picks_its_device():
        return
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        raise RuntimeError(f"No backend type associated with device type cpu, in {name}")
    if name in _INDEX:  # a device's tensor takes the host's indices and values
        hosts, given = [args[0]] * is_on_host(args[0]), [args[0], *_tensors(args[1])]
    if any(each.dim() for each in hosts) and not all(map(is_on_host, given)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
