"""Learn what upstream's code does by calling it on a few numbers, with no rank and no device.

The call goes to a copy of the function, in which some globals are stand-ins. Nothing that the job
uses is changed, and nobody's wrapper sees the call.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar

from .declaration import Unsupported
from .introspection import defined
from .layers import definition, nested_code

T = TypeVar("T")


def trial_of(module: str, attribute: str) -> Callable[[Callable[[Any], T]], Callable[[], T]]:
    """The decorated function is given upstream's, and its answer holds until that is replaced."""

    def decorate(hold: Callable[[Any], T]) -> Callable[[], T]:
        remembered = functools.cache(hold)
        return lambda: remembered(defined(module, attribute))

    return decorate


class Trial:
    """A context in which any error means that the code is unknown.

    `stand_ins` replace the globals of those names. In torch, `cuda` does nothing, and `distributed`
    has only the `collectives` that are given, so that no call can reach another rank.
    """

    def __init__(self, subject: str, collectives: Any = (), **stand_ins: Any) -> None:
        import torch

        distributed = SimpleNamespace(ReduceOp=torch.distributed.ReduceOp, **dict(collectives))
        without_ranks = _Overlay(torch, distributed=distributed, cuda=Inert())
        self._subject = subject
        self._stand_ins = {"torch": without_ranks, "dist": distributed, **stand_ins}
        self._copies: dict[FunctionType, FunctionType] = {}
        self._running = self._run()

    @contextlib.contextmanager
    def _run(self) -> Iterator["Trial"]:
        import torch

        try:
            with torch.device("cpu"), torch.enable_grad():
                yield self
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"{self._subject} is not code that we know ({error!r})") from error

    def __enter__(self) -> "Trial":
        return self._running.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._running.__exit__(*raised)

    def copy(self, function: FunctionType) -> FunctionType:
        """With copies of the helpers that it calls, so that they get the stand-ins too."""
        if function not in self._copies:
            code, scope = function.__code__, dict(function.__globals__)
            cells = tuple(CellType() for _ in code.co_freevars)
            made = FunctionType(code, scope, None, function.__defaults__, cells)
            made.__kwdefaults__, self._copies[function] = function.__kwdefaults__, made
            for name in {name for each in nested_code(code) for name in each.co_names} & {*scope}:
                scope[name] = self._stand_ins.get(name) or self._in_trial(scope[name], function)
            for cell, own in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self._in_trial(own.cell_contents, None)
        return self._copies[function]

    def _in_trial(self, value: Any, user: FunctionType | None) -> Any:
        if not isinstance(value, FunctionType):
            return value
        helper = definition(value, value.__name__)
        if helper is None:
            return value
        is_library = (
            user and _package(helper) != _package(user) and helper.__name__ != user.__name__
        )
        return value if is_library else self.copy(helper)

    def instance(self, cls: type, **attributes: Any) -> Any:
        """It has these attributes and the methods of `cls`. Any other attribute is `None`."""
        return _Instance(self, cls, attributes)


class Blank(SimpleNamespace):
    """A config in which whatever was not given is `None`."""

    def __getattr__(self, name: str) -> None:
        return None


class Inert:
    """Any call, attribute or `with` leads back to it: for loggers, timers and streams."""

    def _itself(self, *_: Any, **__: Any) -> "Inert":
        return self

    __call__ = __getattr__ = __enter__ = _itself

    def __exit__(self, *_: Any) -> None:
        pass


class _Overlay(SimpleNamespace):
    def __init__(self, beneath: Any, **attributes: Any) -> None:
        super().__init__(_beneath=beneath, **attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._beneath, name)


class _Instance:
    def __init__(self, trial: Trial, cls: type, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _trial=trial, _class=cls)

    def __getattr__(self, name: str) -> Any:
        if (method := definition(getattr(self._class, name, None), name)) is None:
            return None
        is_static = isinstance(inspect.getattr_static(self._class, name), staticmethod)
        return self._trial.copy(method) if is_static else MethodType(self._trial.copy(method), self)


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]
