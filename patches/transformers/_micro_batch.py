"""One micro-batch's loss, weighted by its share of the step.

`Trainer`'s own `compute_loss` is called stock here. Its terms are weighted as they are computed.
A loss that other code builds is weighted only if it proves to be one plain mean.
"""

import weakref
from collections.abc import Callable
from typing import Any

from mcore_gradfix.frameworks.transformers.items import (
    LABELS,
    NEXT_TOKENS,
    SAMPLES,
    items_of,
    labels_in,
)
from mcore_gradfix.frameworks.transformers.trainer import (
    data_ranks,
    is_divided_later,
    micro_batches,
    pretrained_model,
)
from mcore_gradfix.patching import Context

from ._terms import Term

left_alone: weakref.WeakSet[Any] = weakref.WeakSet()
"""Trainers that rework the stock loss, perhaps to make up for the fault."""


class MicroBatch:
    def __init__(self, context: Context, trainer: Any, inputs: Any, count: Any) -> None:
        self._context, self.trainer = context, trainer
        self._items = items_of(trainer)
        keys = self._items.keys if self._items else ()
        self._labels = [labels_in(inputs, key) for key in keys]
        self._inputs = dict(inputs) if self._items and any(map(_is_given, self._labels)) else None
        self._steps = micro_batches(trainer)
        self._summed_over = self._steps * data_ranks(trainer)
        self._is_divided_later = is_divided_later(trainer, count)
        self._weights_terms = False
        self._terms: list[Term] = []
        self._stock: tuple[Any, int] | None = None
        """Its loss, and that tensor's version."""
        self._has_balancing, self._multiplier = False, 1.0
        self._neutral: list[tuple[Any, Any]] = []
        """Each factor that we brought into the loss, with the value that takes it out again."""

    def on_term(self, term: Term) -> Any:
        self._terms.append(term._replace(value=term.value.clone()))  # its caller may scale it
        return (
            self._weighted(term.value, self._share_of(term)) if self._weights_terms else term.value
        )

    def _share_of(self, term: Term) -> Any:
        """It is 1 for a mean over items that we did not count."""
        import torch

        device = term.value.device
        share = torch.full((), 1 if term.count is not None else self._summed_over, device=device)
        if term.count is None or self._items is None or self._inputs is None:
            return share
        counts = self._items.in_batch(self._inputs)
        shares, counts = self._items.shares(counts).to(device), counts.to(device)
        size = term.target.numel()
        rows = [row for row, labels in enumerate(self._labels) if labels is not None]
        alike = [row for row in rows if self._labels[row].numel() == size]
        # The likeliest comes last, and so decides where counts happen to be equal.
        kinds = (LABELS, NEXT_TOKENS, SAMPLES)
        if alike or size != len(self._labels[rows[0]]):
            kinds = (SAMPLES, LABELS, NEXT_TOKENS)
        for row in alike or rows:
            copies, rest = divmod(size, self._labels[row].numel())  # as for several future tokens
            for kind in kinds:
                own = counts[row, kind] * (copies if copies and not rest else 1)
                share = torch.where(own == term.count, shares[row, kind], share)
        for row in alike:
            is_same = (self._labels[row].flatten().to(device) == term.target.flatten()).all()
            is_counted = is_same & (counts[row, LABELS] == term.count)
            share = torch.where(is_counted, shares[row, LABELS], share)
        return share

    def _weighted(self, mean: Any, share: Any) -> Any:
        import torch

        self._neutral.append((share, 1))
        return (torch.where(share > 0, mean, 0) * share).to(mean.dtype)  # a mean of none is NaN

    def stock_loss(self, compute: Callable[[Any], Any], count: Any, multiplier: float) -> Any:
        """`compute` gets the count, and gives the loss, times `multiplier`, with the outputs."""
        is_counted = self.trainer.model_accepts_loss_kwargs and count is not None
        if self._stock or self.trainer.compute_loss_func or is_counted == self._is_divided_later:
            return compute(count)
        # Terms that use the count come out as they did, and all others are divided.
        divisor = _scalar(self._steps * multiplier, count) if is_counted else None
        if divisor is not None:
            self._neutral += [(divisor, 1), (per_micro_batch := count / divisor, count)]
            count, self._multiplier = per_micro_batch, multiplier
        self._weights_terms, seen = True, len(self._terms)
        try:
            loss, outputs = compute(count)
        finally:
            self._weights_terms = False
        self._has_balancing = getattr(getattr(outputs, "aux_loss", None), "requires_grad", False)
        if divisor is not None:
            loss = (loss / divisor.to(loss.device)).to(_at_most_fp32(loss))
        elif len(self._terms) == seen and (share := self._share_of_next_tokens()) is not None:
            loss = self._weighted(loss, share.to(loss.device))
        self._stock = loss, loss._version
        return loss, outputs

    def _share_of_next_tokens(self) -> Any:
        """For a decoder whose loss is a kernel of its own, as Liger's is."""
        model, tokens = pretrained_model(self.trainer), labels_in(self._inputs, "input_ids")
        if self._items is None or tokens is None or self._labels[0] is None:
            return None
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", True)
        is_decoder = hasattr(model, "generate") and not has_encoder
        if not is_decoder or self._labels[0].shape != tokens.shape:
            return None
        return self._items.share_of_next_tokens(self._inputs)

    def final_loss(self, loss: Any) -> Any:
        """Gets what the trainer's `compute_loss` returned, whoever wrote that."""
        if self._stock is None:
            return self._own_loss(loss)
        stock, version = self._stock
        is_off = bool(self._terms) or self._has_balancing or len(self._neutral) == 1
        self._weights_terms = bool(self._terms)  # recomputation has to repeat the forward pass
        if stock._version == version and (loss is stock or _is_equal(loss, stock)):
            if is_off:
                self._say_so("weighted by each micro-batch's share of the step")
            return loss
        return self._as_unpatched(loss, stock, is_off)

    def _as_unpatched(self, loss: Any, stock: Any, is_off: bool) -> Any:
        import torch

        if (
            len(self._terms) == 1 and stock.requires_grad and stock is not loss and not loss.dim()
        ):  # for the log
            (slope,) = torch.autograd.grad(loss, stock, retain_graph=True, materialize_grads=True)
            unweighted = self._terms[0].value * self._multiplier
            loss = loss + (slope * (unweighted - stock)).detach().to(loss)
        for factor, neutral in self._neutral:  # the backward pass has yet to read them
            factor.data.copy_(neutral)
        left_alone.add(self.trainer)
        if is_off:
            self._context.give_up(
                f"{type(self.trainer).__name__}.compute_loss changes Trainer's loss, "
                "so it is left alone, and may weigh micro-batches wrongly. "
                "mcore-gradfix check tells whether it does"
            )
        return loss

    def _own_loss(self, loss: Any) -> Any:
        import torch

        terms = [each for each in self._terms if each.value.requires_grad]
        if len(terms) != 1 or terms[0].count is None or loss.dim():
            return loss
        if self._is_divided_later and self._inputs is None:
            return loss
        (term,), ranks = terms, self._summed_over // self._steps
        if self._is_divided_later:
            factors, right = [1.0], self._share_of(term)
        else:
            multipliers = {1, ranks} if self.trainer.args.average_tokens_across_devices else {1}
            factors = [each / steps for each in multipliers for steps in {1, self._steps}]
            right = self._share_of(term) / self._steps
        mean, weight = term.value.detach().to(loss.device), loss.new_ones((), dtype=torch.float32)
        for factor in factors:
            is_it = torch.isclose(loss.detach().float(), (mean * factor).float(), 1e-6, 0)
            weight = torch.where(is_it, right.to(loss.device) / factor, weight)
        # Or code that divides as it should would be rounded differently.
        weight = torch.where((weight - 1).abs() < 1e-6, 1, weight)
        self._say_so(
            "weighted by each micro-batch's share of the step, if the loss is a plain mean"
        )
        return (loss * weight).to(loss.dtype)

    def _say_so(self, what: str) -> None:
        self._context.changed_in(self.trainer, what, self.trainer.model.parameters())


def _is_given(value: Any) -> bool:
    return value is not None


def _is_equal(loss: Any, stock: Any) -> bool:
    return loss.shape == stock.shape and bool(loss.isclose(stock.to(loss), 0, 0, True).all())


def _scalar(value: float, like: Any) -> Any:
    """Dividing by it and multiplying again must lose no bit of an fp32 gradient."""
    import math

    import torch

    device = getattr(like, "device", torch.device("cpu"))
    is_exact = math.frexp(value)[0] == 0.5 or device.type not in ("cpu", "cuda")  # no fp64 there
    return torch.full((), value, dtype=torch.float32 if is_exact else torch.float64, device=device)


def _at_most_fp32(loss: Any) -> Any:
    import torch

    return torch.float32 if loss.dtype == torch.float64 else loss.dtype
