"""See each term of a loss as it is computed, by standing in for torch's loss functions."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from mcore_gradfix.frameworks.transformers.items import IGNORED
from mcore_gradfix.patching import overridden


class Term(NamedTuple):
    """One number: a mean over `count` items, or a sum over samples if that is `None`."""

    value: Any
    target: Any
    count: Any


OnTerm = Callable[[Term], Any]
"""Gives what the caller of the loss function gets."""

_ELEMENTWISE = ("weight", "size_average", "reduce", "reduction")
_PARAMETERS = {
    "cross_entropy": ("weight", "size_average", "ignore_index", "reduce", "reduction"),
    "nll_loss": ("weight", "size_average", "ignore_index", "reduce", "reduction"),
    "binary_cross_entropy": _ELEMENTWISE,
    "binary_cross_entropy_with_logits": _ELEMENTWISE,
    "mse_loss": _ELEMENTWISE[1:],
    "l1_loss": _ELEMENTWISE[1:],
    "smooth_l1_loss": _ELEMENTWISE[1:],
    "ctc_loss": ("input_lengths", "target_lengths", "blank", "reduction"),
}
"""Those after the input and the target, as far as the reduction."""

# The stand-ins are the same functions in every step, or `torch.compile` would compile anew.
_now = SimpleNamespace(on_term=None, originals={}, is_inside=False)


def _term(name: str, value: Any, target: Any, given: dict[str, Any]) -> Term | None:
    reduction = given.get("reduction", "mean")
    if value.dim() or given.get("size_average") is not None:
        return None
    if name == "ctc_loss":
        return Term(value, target, len(given["input_lengths"]) if reduction == "mean" else None)
    if reduction != "mean":
        return None  # whoever asks for a sum divides it by something
    if "ignore_index" not in _PARAMETERS[name]:
        return Term(value, target, target.numel())
    if target.is_floating_point():  # a probability for each class
        return Term(value, target, target.numel() // target.shape[min(1, target.dim() - 1)])
    return Term(value, target, (target != given.get("ignore_index", IGNORED)).sum())


def _is_traced(logits: Any, *_: Any) -> bool:
    """A compiled graph would keep the weight of its first micro-batch."""
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_compiling() or torch._subclasses.fake_tensor.is_fake(logits))


def _stand_in(name: str) -> Callable[..., Any]:
    def loss(*args: Any, **kwargs: Any) -> Any:
        original = _now.originals[name]
        if _is_traced(*args, *kwargs.values()):
            return original(*args, **kwargs)
        if _now.is_inside or _now.on_term is None:  # a mode or a subclass of Tensor calls again
            return original(*args, **kwargs)
        _now.is_inside = True
        try:
            value = original(*args, **kwargs)
        finally:
            _now.is_inside = False
        names = ("input", "target", *_PARAMETERS[name])
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        term = _term(name, value, given.get("target", given.get("targets")), given)
        return value if term is None else _now.on_term(term)

    loss.__name__ = name
    return loss


_STAND_INS = {name: _stand_in(name) for name in _PARAMETERS}


class _Smoother:
    """`Trainer`'s label smoothing is a mean of its own, unless it is given the step's count."""

    def __init__(self, smoother: Any) -> None:
        self._smoother = smoother

    def __getattr__(self, name: str) -> Any:
        return getattr(self._smoother, name)

    def __call__(self, output: Any, labels: Any, shift_labels: bool = False, **count: Any) -> Any:
        value = self._smoother(output, labels, shift_labels=shift_labels, **count)
        if any(each is not None for each in count.values()):
            return value
        target = labels[..., 1:] if shift_labels else labels
        return _now.on_term(Term(value, target, (target != IGNORED).sum()))


@contextlib.contextmanager
def seeing_terms(trainer: Any, on_term: OnTerm) -> Iterator[None]:
    from torch.nn import functional

    from transformers.trainer_pt_utils import LabelSmoother

    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(_now, "on_term", on_term))
        for name, stand_in in _STAND_INS.items():
            if (original := getattr(functional, name)) is not stand_in:
                _now.originals[name] = original
                stack.enter_context(overridden(functional, name, stand_in))
        if type(trainer.label_smoother) is LabelSmoother:
            smoother = _Smoother(trainer.label_smoother)
            stack.enter_context(overridden(trainer, "label_smoother", smoother))
        yield
