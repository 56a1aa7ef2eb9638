"""Megatron's router: the weight that it gives each auxiliary loss, and giving one another."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


def _method(kind: str) -> str:
    return "apply_z_loss" if kind == Z_LOSS else f"_apply_{kind}"


def hook(kind: str, wrapper: Callable[..., Any], optional: bool = False) -> Hook:
    takes = ("logits",) if kind == Z_LOSS else ("routing_map",)
    return Hook(MODULE, f"{CLASS}.{_method(kind)}", wrapper, optional, takes)


def upstream_weight(kind: str, ranks: int, **batch: Any) -> float:
    """What the installed router multiplies a loss by, found by a trial on `ranks` TP x CP ranks."""
    code = tuple(defined(MODULE, f"{CLASS}.{name}") for name in (_method(kind), _ATTACH))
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


@dataclass
class Tokens:
    """Of the ranks that share a balancing loss, apart from padding."""

    counted: Any = None
    assumed: Any = None
    """By upstream. Without a mask it takes every rank to have as many as this one."""


@contextlib.contextmanager
def counting_tokens(router: Any) -> Iterator[Tokens]:
    """From the sum that upstream makes on every rank, so that no batch decides on a collective."""
    module, tokens = sys.modules[MODULE], Tokens()
    count = getattr(module, _COUNT)

    def counted(*args: Any, **kwargs: Any) -> Any:
        for_each_expert, _, tokens.assumed = found = count(*args, **kwargs)
        tokens.counted = for_each_expert.sum() // router.topk
        return found

    with overridden(module, _COUNT, counted):
        yield tokens


def z_loss_tokens(logits: Any, padding_mask: Any) -> Any:
    """This rank's, on the device."""
    import torch

    if padding_mask is not None:
        return (~padding_mask).sum()
    return torch.full((), len(logits), dtype=torch.long, device=logits.device)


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
    with overridden(router, _PER_TOKEN, False), counting_tokens(router) as tokens:
        activation = attach()
    factor = weight(tokens)
    scale_attached_loss(context, activation, lambda: factor)
    return activation
