"""Import a stack without starting the accelerator's driver, which does not survive a fork.

Frameworks ask about the device as they are imported, as Transformer Engine does for its compute
capability. Another process finds those answers, so that every rank can be forked from this one.
"""

import contextlib
import functools
import importlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

from .output import silence

T = TypeVar("T")

_QUESTIONS = (
    *("is_available", "device_count", "current_device", "is_bf16_supported"),
    *("get_device_name", "get_device_capability", "get_device_properties"),
)
_PROBE_SECONDS = 60


def elsewhere(ask: Callable[[str], T], device: str) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_quietly, ask, device).result()


def _quietly(ask: Callable[[str], T], device: str) -> T:
    with silence(errors_too=False):
        return ask(device)


def interface(device: str) -> Any:
    """`torch.cuda` or `torch.npu`."""
    if device == "npu":
        importlib.import_module("torch_npu")
    return getattr(importlib.import_module("torch"), device)


def _answers(device: str) -> dict[str, Any]:
    found = {}
    for name in _QUESTIONS:
        with contextlib.suppress(Exception):  # the framework that asks then gets the same error
            found[name] = getattr(interface(device), name)(*[0] * name.startswith("get_"))
    if properties := found.get("get_device_properties"):
        fields = {name: getattr(properties, name) for name in dir(properties) if name[0] != "_"}
        plain = {name: each for name, each in fields.items() if isinstance(each, int | str)}
        found["get_device_properties"] = SimpleNamespace(**plain)
    return found


@contextlib.contextmanager
def left_alone(device: str) -> Iterator[None]:
    """A module may keep a stand-in, which afterwards passes its calls on."""
    answers, module = elsewhere(_answers, device), interface(device)

    def stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def answer(*args: Any, **kwargs: Any) -> Any:
            return answers[name] if name in answers else original(*args, **kwargs)

        return answer

    originals = {name: getattr(module, name) for name in answers}
    stand_ins = {name: stand_in(name, each) for name, each in originals.items()}
    vars(module).update(stand_ins)
    try:
        yield
    finally:
        answers.clear()
        kept = (name for name, each in stand_ins.items() if vars(module)[name] is each)
        vars(module).update({name: originals[name] for name in kept})


def works_in_a_fork(device: str) -> bool:
    """A library may have started the driver all the same."""
    probe = multiprocessing.get_context("fork").Process(target=_quietly, args=(_compute, device))
    probe.start()
    probe.join(_PROBE_SECONDS)
    probe.kill()
    return probe.exitcode == 0


def _compute(device: str) -> None:
    try:
        importlib.import_module("torch").ones(1, device=device).add(1).item()
    except Exception:
        raise SystemExit(1) from None
