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


class GradientPart(NamedTuple):
    """What this rank holds of a parameter's gradient, once that is reduced."""

    parameter: Any
    start: int
    """Of `values`, among the elements of this rank's parameter."""
    values: Any
    """A flat tensor."""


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

    def existing_models(self) -> list[Any]:
        cls = target(*self.model)
        return live_instances(cls) if isinstance(cls, type) else []
