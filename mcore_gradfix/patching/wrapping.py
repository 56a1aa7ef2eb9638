"""Put one wrapper on one attribute, and take exactly that wrapper off again."""

import functools
import inspect
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any

from .context import Context
from .declaration import Hook, Unsupported
from .introspection import signature_of, target
from .layers import wrapped_callables


class Decision:
    """Whether a patch acts on the installed code. Once a job trains, that is asked once a step."""

    updates = 0
    """Those that this process has begun."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask, self.acts = ask, False
        self.holds_until = -1

    def renew(self) -> bool:
        self.acts, self.holds_until = self._ask(), Decision.updates or -1
        return self.acts


class Wrapping:
    """A plain function, because wrapt's proxies cannot be deep-copied and configs are."""

    def __init__(self, hook: Hook, context: Context, decision: Decision) -> None:
        self.target = f"{hook.module}.{hook.attribute}"
        path, _, self._name = hook.attribute.rpartition(".")
        self._find_owner = functools.partial(target, hook.module, path)
        self._owner = self._find_owner()
        original = getattr(self._owner, self._name, None)
        if self._owner is None or not callable(original):
            raise Unsupported(f"{self.target} does not exist")
        self._original = inspect.getattr_static(self._owner, self._name, original)
        self._inherited = self._name not in vars(self._owner)
        self._enabled = True
        wrapped = self._recognised(original, hook.takes)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            holds = decision.holds_until == Decision.updates
            if not (self._enabled and (decision.acts if holds else decision.renew())):
                return original(*args, **kwargs)
            return hook.wrapper(context, wrapped, *args, **kwargs)

        self._wrapper = wrapper
        is_static = isinstance(self._original, staticmethod | classmethod)
        self._installed = staticmethod(wrapper) if is_static else wrapper
        setattr(self._owner, self._name, self._installed)

    def _recognised(self, original: Any, parameters: tuple[str, ...]) -> Any:
        """`original`, with the signature that someone's wrapper may have hidden."""
        if not parameters and isinstance(original, WrapperDescriptorType):
            return original  # such as `object.__setattr__`, whose signature is slow to find
        try:
            own = inspect.signature(original)
            signature = signature_of(original, self._name, own)
            is_hidden = signature is not own and signature != own
        except ValueError:  # compiled code need not have one
            signature, is_hidden = inspect.Signature(), False
        if not signature.parameters.keys() >= {*parameters}:
            raise Unsupported(f"{self.target} does not take {', '.join(parameters)} by name")
        if not is_hidden:
            return original

        @functools.wraps(original)
        def with_signature(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

        vars(with_signature)["__signature__"] = signature
        return with_signature

    @property
    def in_place(self) -> bool:
        """Whether a call to the target, looked up now, still comes through us."""
        owner = self._find_owner()
        # A subclass that was put in the owner's place reaches us through `super()`.
        if owner is not self._owner and self._owner not in getattr(owner, "__mro__", ()):
            return False
        current = getattr(self._owner, self._name, None)
        return any(layer is self._wrapper for layer in wrapped_callables(current))

    def remove(self) -> None:
        """Under someone else's wrapper ours has to stay, so there it only passes calls on."""
        self._enabled = False
        if vars(self._owner).get(self._name) is not self._installed:
            return
        if self._inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


class overridden:
    """Give one object another attribute, for the length of a call into upstream's code.

    It is in every layer's path, where a generator would make three times the calls.
    """

    def __init__(self, owner: object, name: str, value: object) -> None:
        self._attributes, self._name, self._value = owner.__dict__, name, value

    def __enter__(self) -> None:
        attributes, name = self._attributes, self._name
        self._own = {name: attributes[name]} if name in attributes else {}
        attributes[name] = self._value

    def __exit__(self, *_: object) -> None:
        del self._attributes[self._name]
        self._attributes |= self._own
