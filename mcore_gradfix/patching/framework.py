"""What the engine needs to know of a framework. Each module in `frameworks` declares this."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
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
    steps_taken: Callable[[Any], int | None] = lambda _: None
    """If it counts them itself. A count in `Framework.step_counts` comes first."""
    pairs_experts_by_name: bool = False
    """Whether `diff` may rely on an expert's name being the same on every layout."""


@dataclass(frozen=True)
class DataParallel:
    """How the guard reads the step of a model whose ranks are the whole job's.

    A function gets that model first, unless it is about a parameter alone. The defaults are for
    a model that every rank holds whole.
    """

    passes: tuple[tuple[str, str], ...]
    """The model's methods, as a module and an attribute, that come before a micro-batch's backward
    pass. One may call another."""
    update: tuple[str, str]
    """Its method that clips the reduced gradients and applies them."""
    parameters: Callable[[Any], Iterable[tuple[str, Any]]]
    """With their names."""
    device: Callable[[Any], Any]
    replicas: Callable[[Any, str], Any]
    """The process group over which the gradients of an `expert_group` are reduced."""
    share_of_the_norm: Callable[[Any, Any], float]
    """By which this rank weights its part of a parameter's gradient, for that to count once."""
    coarsest_spacing: Callable[[Any], float]
    """Of the dtypes that a gradient passes through."""
    after_update: tuple[str, str] | None = None
    """A later method, if `update` only comes before the clipping."""
    is_guarded: Callable[[Any], bool] = lambda _: True
    """Not if it has no ranks, or leaves its step to another framework."""
    clipping_threshold: Callable[[Any], float] = lambda _: 0.0
    clipping_norm: Callable[[Any, float], float | None] = lambda *_: None
    """That of the last update, if the model tells. It also gets the loss scale before that."""
    optimizer_after_clipping: Callable[[Any], Any] = lambda _: None
    """The one that steps next, if each parameter's `grad` is clipped in place."""
    loss_scale: Callable[[Any], float] = lambda _: 1.0
    """That which the gradients carry until the update."""
    keeps_gradients_whole: Callable[[Any], bool] = lambda _: True
    changed_after_backward: Callable[[Any], set[Any]] = lambda _: set()
    """Parameters whose gradient is rightly more than its replicas' sum by the update."""
    stage: Callable[[Any], int | None] = lambda _: None
    """In a pipeline."""
    tp_group: Callable[[Any], Any] = lambda _: None
    """One over which the gradients of replicated parameters have to be equal already."""
    why_unreadable: Callable[[Any], str | None] = lambda _: None
    expert_group: Callable[[Any], str] = lambda _: ""
    """Of a parameter. It is empty for one that is no expert's."""
    is_shard: Callable[[Any], bool] = lambda _: False
    """Whether a parameter is, over TP."""
    size_if_partitioned: Callable[[Any], int | None] = lambda _: None
    """Of a whole parameter, if no rank keeps all of its weights."""
    remedy: str = "look for code that changes gradients before the step"
    """For micro-batches that do not count once each, and for a wrong norm."""

    def size(self, parameter: Any) -> int:
        return int(self.size_if_partitioned(parameter) or parameter.numel())

    def trained(self, model: Any) -> dict[str, Any]:
        named = self.parameters(model)
        return {name: each for name, each in named if each.requires_grad and self.size(each)}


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
    packages: Mapping[str, str]
    """Those whose versions decide what its patches do, each with the module that a job imports."""
    updates: Updates | None = None
    """Without it, `record` sees only the `torch.optim` optimizer inside the framework's own."""
    synchronize: Callable[[], None] = lambda: None
    """Waits until this rank's device has done its work."""
    data_parallel: DataParallel | None = None
    """With it the guard checks its steps, unless it has checks of its own for the framework."""
    is_often_only_imported: bool = False
    """By other frameworks' jobs. They hear of unknown code in it only if they build its model."""
    related_packages: Mapping[str, str] = field(default_factory=dict)
    """As `packages`: further ones whose versions a recording states."""
    step_counts: Mapping[str, str] = field(default_factory=dict)
    """By the module of a trainer's loop, where the variables of its functions count the steps."""
    exported_variables: tuple[str, str] | None = None
    """The module and the name of a list: its launcher sends other hosts only the variables that
    start with one of these."""

    def existing_models(self) -> list[Any]:
        cls = target(*self.model)
        return live_instances(cls) if isinstance(cls, type) else []
