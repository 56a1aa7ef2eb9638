"""What the engine needs to know of a framework. Each module in `frameworks` declares this."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .declaration import Patch
from .introspection import live_instances, target

stepped: weakref.WeakSet[Any] = weakref.WeakSet()
"""The models that the patches have been given in a step."""


def revisit_models() -> None:
    """Have every model looked at again on its next step, because layers or patches were added."""
    stepped.clear()


class Lifecycle(NamedTuple):
    """What a framework's hooks call at each stage of a model's life."""

    before_building: Callable[[], None]
    when_ready: Callable[[Any], None]
    """Gets the model once it is whole, and wrapped for data parallelism."""
    in_step: Callable[[list[Any]], None]
    """Gets this rank's models in every step, before the optimizer uses their gradients."""
    before_forward: Callable[[Any, Callable[[], Iterable[Any]]], None]
    """Gets a model before each forward pass that trains it, and a function that gives the groups
    whose ranks are there too."""


class GradientPart(NamedTuple):
    """What this rank holds of a parameter's gradient, once that is reduced."""

    parameter: Any
    start: int
    """Of `values`, among the elements of this rank's parameter."""
    values: Any
    """A flat tensor."""


class LocalParameter(NamedTuple):
    """A parameter as this rank holds it, when an optimizer is about to update it."""

    name: str
    """The same on every layout, as far as the framework can tell."""
    weights: Any
    """A tensor: this rank's shard, or the whole."""
    is_trained: bool = True
    gradient: Any = None
    """A tensor of the reduced gradient's elements from `start` on. `None` stands for all zero."""
    start: int = 0
    scale: Any = 1.0
    """By which loss scaling or clipping has multiplied the gradient. A number or a tensor."""
    addends: int = 1
    """How many ranks' gradients the optimizer has yet to add up."""
    master: Any = None
    """A tensor: the optimizer's fp32 copy of the weights from `start` on, if it keeps one."""
    is_shard: bool = False
    """Whether the framework says so."""
    clipped_by: Any = None
    """The part of `scale` that clipping makes, if it is over."""
    is_updated_later: bool = False
    """Whether this rank learns of another's update only in the next step."""
    why_unreadable: str | None = None


class Outcome(NamedTuple):
    is_applied: bool
    """False if the update was skipped, as after an overflow in fp16."""
    grad_norm: Any = None
    threshold: float | None = None
    """The norm that the update clipped its gradients to, with 0 for no clipping."""


class Axis(NamedTuple):
    size: int
    place: int
    """This rank's."""


@dataclass(frozen=True)
class Updates:
    """How to read an optimizer's update. Each function gets the object whose method makes it."""

    methods: tuple[tuple[str, str], ...]
    """Each as a module and an attribute. One may call another."""
    parameters: Callable[[Any, list[Any]], Iterable[LocalParameter]]
    """Before the update, with no collective. It also gets the models that are being trained."""
    outcome: Callable[[Any, Any], Outcome]
    """After it. It also gets what the method returned."""
    axes: Callable[[Any], Mapping[str, Axis]]
    """Parallel axes, by the names that users know."""
    modes: Callable[[Any, list[Any]], Iterable[str]]
    """Words for what else decides which code runs, such as "ZeRO-3"."""


@dataclass(frozen=True)
class Framework:
    name: str
    """That of its module, by which a folder of patches names it."""
    model: tuple[str, str]
    """The module and the name of the class whose instances are ready to train."""
    lifecycle: Callable[[Lifecycle], Patch]
    """Makes the hooks."""
    end_of_step: tuple[str, str]
    """A function that every rank calls once a step, after its gradients are reduced."""
    groups: Callable[[Any], Mapping[str, Any]]
    """A model's process groups on this rank, by axis. Together they span the ranks that train it.
    `None` stands for one that is not known."""
    gradients: Callable[[Any], Iterable[GradientPart]]
    """A model's reduced gradients, before the optimizer's step."""
    packages: tuple[str, ...]
    """Those whose versions decide what its patches do."""
    updates: Updates | None = None
    """Without it, `record` sees only the `torch.optim` optimizer inside the framework's own."""
    synchronize: Callable[[], None] = lambda: None
    """Waits until this rank's device has done its work."""

    def existing_models(self) -> list[Any]:
        cls = target(*self.model)
        return live_instances(cls) if isinstance(cls, type) else []
