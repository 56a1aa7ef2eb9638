"""Megatron's router: the weight that it gives each auxiliary loss, and giving one another."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import Context, Hook, Trial, Unsupported, defined, overridden, target
from mcore_gradfix.patching.trial import Blank, Inert

from ._attached import scale_attached_loss

MODULE, CLASS = "megatron.core.transformer.moe.router", "TopKRouter"
Z_LOSS = "z_loss"
BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_PER_TOKEN = "calculate_per_token_loss"
_ATTACH = "attach_and_log_load_balancing_loss"
_COUNT = "get_tokens_per_expert_and_token_count"
_ROWS = 4  # of each sequence on each rank, in a trial


@functools.cache
def _method(kind: str) -> str:
    return "apply_z_loss" if kind == Z_LOSS else f"_apply_{kind}"


def hook(kind: str, wrapper: Callable[..., Any], optional: bool = False) -> Hook:
    takes = ("logits",) if kind == Z_LOSS else ("probs", "routing_map")
    return Hook(MODULE, f"{CLASS}.{_method(kind)}", wrapper, optional, takes)


def upstream_weight(kind: str, ranks: int, **batch: Any) -> float:
    """What the installed router multiplies a loss by, found by a trial on `ranks` TP x CP ranks."""
    code = defined(MODULE, f"{CLASS}.{_method(kind)}"), defined(MODULE, f"{CLASS}.{_ATTACH}")
    return _weight(code, kind, ranks, **batch)


@functools.cache
def _weight(
    _code: object,
    kind: str,
    ranks: int,
    per_token: bool = True,
    padded: bool = False,
    uneven: bool = False,
    sequences: int = 1,
    dp: int = 1,
    depths: int | None = None,
) -> float:
    """Under per-token loss it is given over the micro-batch's tokens. With `uneven` padding the
    other ranks have more tokens than this one. With `depths` it is in a repeated MTP layer."""
    import torch

    def over(group: Any) -> int:
        """The group's tokens over this rank's."""
        return int(2 * group.size() - 1 if uneven else group.size())

    def all_reduce(tensor: Any, group: Any = None, **_: Any) -> None:
        tensor.mul_(over(group))

    def count(*args: Any, **kwargs: Any) -> Any:
        counts.append(trial.copy(defined(MODULE, _COUNT))(*args, **kwargs))
        return counts[-1]

    attached: list[Any] = []
    counts: list[Any] = []
    reduce = defined("megatron.core.tensor_parallel.mappings", "_reduce")
    trial: Trial = Trial(
        f"{CLASS}.{_method(kind)}",
        {"all_reduce": all_reduce},
        MoEAuxLossAutoScaler=Blank(apply=lambda _, loss: attached.append(loss)),
        switch_load_balancing_loss_func=lambda *_, **__: torch.tensor(
            float(sequences if kind == "seq_aux_loss" else 1)
        ),
        z_loss_func=lambda _, coefficient, **__: torch.tensor(coefficient),
        reduce_from_tensor_model_parallel_region=lambda *given: trial.copy(reduce)(*given),
        save_to_aux_losses_tracker=Inert(),
        get_moe_metrics_tracker=Inert(),
        get_tokens_per_expert_and_token_count=count,
    )
    with trial:
        group = Blank(size=lambda: ranks)
        router = trial.instance(
            target(MODULE, CLASS),
            config=Blank(
                num_layers=1,
                num_moe_experts=1,
                moe_z_loss_coeff=1.0,
                mtp_use_repeated_layer=bool(depths),
                mtp_num_layers=depths,
            ),
            is_mtp_layer=bool(depths),
            get_aux_loss_coeff=lambda _: 1.0,
            calculate_per_token_loss=per_token,
            tp_cp_group=group,
            tp_dp_cp_group=Blank(size=lambda: ranks * dp),
            global_tokens_per_expert=torch.zeros(1),
            ga_steps=0,
            layer_number=1,
            topk=1,
            training=True,
        )
        routed = torch.arange(_ROWS * sequences)[:, None] < (_ROWS - padded) * sequences
        scores, apply = routed.float(), getattr(router, _method(kind))
        if kind == Z_LOSS:
            apply(scores, padding_mask=~routed[:, 0] if padded else None)
        else:
            shape = (_ROWS, sequences) if kind == "seq_aux_loss" else ()
            apply(scores, scores, routed, *shape, with_padding_mask=padded)
            if len(counts) != 1:
                raise Unsupported(f"{CLASS}.{_method(kind)} is not known to count by {_COUNT}")
        (loss,) = attached
        return round(float(loss) / (int(routed.sum()) * over(group) if per_token else 1), 6)


class Tokens:
    """Of the ranks that share a balancing loss, apart from padding.

    They come from the sum that upstream makes on every rank, so no batch decides on a collective.
    """

    for_each_expert: Any = None
    assumed: Any = None
    """By upstream. Without a mask it takes every rank to have as many as this one."""

    def counting(
        self, router: Any, attach: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """It gives what `attach` does."""
        self._router, upstream = router, sys.modules[MODULE].__dict__
        self._count, upstream[_COUNT] = upstream[_COUNT], self._noting
        try:
            return attach(*args, **kwargs)
        finally:
            upstream[_COUNT] = self._count

    def _noting(self, *args: Any, **kwargs: Any) -> Any:
        self.for_each_expert, _, self.assumed = found = self._count(*args, **kwargs)
        return found

    @property
    def counted(self) -> Any:
        each = self.for_each_expert
        return None if each is None else each.sum() // self._router.topk


def z_loss_tokens(rows: int, padding_mask: Any, device: Any) -> Any:
    """This rank's, on the device."""
    import torch

    if padding_mask is not None:
        return (~padding_mask).sum()
    return torch.full((), rows, dtype=torch.long, device=device)


def summed_over(group: Any, tokens: Any) -> Any:
    import torch

    total = tokens.clone()
    if group.size() > 1:
        torch.distributed.all_reduce(total, group=group)
    return total


def record(context: Context, router: Any, what: str) -> None:
    if router.weight.requires_grad:
        context.changed_in(router, f"of routers: {what}", router.parameters())
    else:  # as under LoRA, where the loss still reaches the layers below
        context.note(what, log=True)


def with_weight(
    context: Context, router: Any, attach: Callable[[], Any], weight: Callable[[Tokens], Any]
) -> Any:
    """Upstream's own weight is switched off, so that nothing is corrected twice."""
    with overridden(router, _PER_TOKEN, False):
        activation = (tokens := Tokens()).counting(router, attach)
    factor = weight(tokens)
    scale_attached_loss(context, activation, lambda: factor)
    return activation
