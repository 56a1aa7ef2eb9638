"""Set a process up so that the GPU-only frameworks import and run on its CPU."""

import functools
import gc
import importlib.util
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..patching.introspection import installed_version
from . import te_release

_FRAMEWORKS = ("transformer_engine", "megatron.core", "mcore_bridge")
_DISTRIBUTIONS = {"megatron": "megatron-core", "swift": "ms-swift"}


@functools.cache
def install() -> None:
    """Supply the device and the kernels. It must come before the frameworks, and is for good."""
    _show_transformer_engine()
    with _naming_what_is_missing():
        if importlib.util.find_spec("transformer_engine") is None:
            raise ModuleNotFoundError(name="transformer_engine")
        install_what_is_there()


@functools.cache
def install_what_is_there() -> None:
    """For a script that may need nothing but torch."""
    _show_transformer_engine()
    too_early = [name for name in _FRAMEWORKS if name in sys.modules]
    if too_early:
        raise RuntimeError(
            f"the CPU stack must be installed before {', '.join(too_early)} is imported"
        )
    # Kernels that torch.compile would generate compute what their eager source does.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.dont_write_bytecode = True  # a training image is left as it was found
    from . import gpu_packages

    gpu_packages.hide()

    from . import (
        accelerate,
        collectives,
        device,
        megatron_training,
        model_kernels,
        te_attention,
        te_extension,
    )
    from .kernels import weight_gradient

    device.install()
    collectives.install()
    accelerate.install()
    te_extension.install()
    te_attention.install()
    model_kernels.install()
    megatron_training.install()
    sys.modules["fused_weight_gradient_mlp_cuda"] = weight_gradient


def _show_transformer_engine() -> None:
    """Our `.pth` file hides it from PEFT while it cannot be imported."""
    if sys.modules.get("transformer_engine", ...) is None:
        del sys.modules["transformer_engine"]


def preload(*modules: str) -> None:
    """Install, then import `modules` once and quietly, so that forked ranks start at no cost."""
    with not_collecting():
        install()
    os.environ.setdefault("LOG_LEVEL", "WARNING")  # mcore-bridge's
    logging.disable(logging.WARNING)
    try:
        with not_collecting(), _naming_what_is_missing(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if any(name.startswith(_FRAMEWORKS) for name in modules):
                te_release.import_or_refuse()
            for name in modules:
                importlib.import_module(name)
    finally:
        logging.disable(logging.NOTSET)
    # Advice on GPU speed, and the frameworks' deprecations among themselves.
    warnings.filterwarnings("ignore", module=r"(megatron|transformer_engine|torch\.distributed)\.")


@contextmanager
def not_collecting() -> Iterator[None]:
    """Imports leave little garbage, and looking for it takes an eighth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _naming_what_is_missing() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(_about(error), name=error.name) from error


def _about(error: ModuleNotFoundError) -> str:
    package = str(error.name).partition(".")[0]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    callers = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    *_, importer = (name for name in callers if name not in ("importlib", "wrapt"))
    if importer == "mcore_gradfix":
        return f"the CPU stack needs {package!r}: install mcore-gradfix with its `cpu` extra"
    is_there = sys.modules.get(package) is not None
    why = f"{_release_of(package)} lacks" if is_there else "is not installed"
    return f"{_release_of(importer)} imports {error.name}, which {why}"


def _release_of(package: str) -> str:
    name = _DISTRIBUTIONS.get(package, package.replace("_", "-"))
    return f"{name} {installed_version(name) or ''}".strip()
