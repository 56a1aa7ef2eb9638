"""Average the auxiliary losses of a per-token job whose loss function returns no token count.

Under per-token loss each is multiplied by its micro-batch's tokens, for the division by all tokens
that ends the step. With `(loss, metrics)` that division never comes. Each is made the mean over all
micro-batches here, as it is without per-token loss. The main loss is left as the trainer scaled it.

The form is known only after the first forward pass, so the weight is chosen in the backward pass.

Skip the patch if your trainer divides the gradients by the tokens itself. It leaves alone a loss
that has a `moe_grad_scale_func` or `mtp_grad_scale_func`. With CUDA graphs, return a token count.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    arguments,
    call_with,
    faulty,
    unknown,
)
from mcore_gradfix.patching.trial import trial_of

from . import _dsa, _mtp, _router, _schedule
from ._attached import scale_attached_loss
from ._loss_form import LossForm, form_of


@dataclass(frozen=True)
class _Step:
    form: LossForm
    config: Any
    micro_batches: float
    """Of all the data-parallel ranks."""
    cp_group: Any


# Like the scales themselves, set by the latest forward step and read during backward.
_step: _Step | None = None


@trial_of(_schedule.MODULE, _schedule.CALC_LOSS)
def _examine(calc_loss: Any) -> Examination:
    """What a fix will look like is open, so anything but the fault is unknown."""
    if _schedule.router_scale(calc_loss, 1, {}) == (1, 0):
        return faulty("the schedule neither counts such a loss's tokens nor averages it")
    return unknown(f"{_schedule.CALC_LOSS} treats a loss without a count in a new way")


def _calc_loss(context: Context, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
    global _step
    import torch

    if not torch.is_grad_enabled():
        return wrapped(*args, **kwargs)
    given = arguments(wrapped, *args, **kwargs)
    config, model, loss_func = given["config"], given["model"], given["loss_func"]
    if not config.calculate_per_token_loss or not isinstance(model, torch.nn.Module):
        _step = None
        return wrapped(*args, **kwargs)
    stages, data, cp_group = _schedule.groups(model)
    has_losses = any(
        getattr(config, name, None)
        for name in ("num_moe_experts", "mtp_num_layers", "dsa_indexer_loss_coeff")
    )
    form = form_of(model, stages if has_losses else None)
    ranks = 1 if data is None else data.size()
    micro_batches = given["num_microbatches"] * ranks / config.context_parallel_size
    _step = _Step(form, config, micro_batches, cp_group)

    def observed(*args: Any, **kwargs: Any) -> Any:
        outputs = loss_func(*args, **kwargs)
        if not kwargs.get("non_loss_data"):
            form.observe(context, has_count=len(outputs) == 3)
            if len(outputs) == 2:
                _tell_what_is_left(context, config, ranks, has_losses)
        return outputs

    return call_with(wrapped, {"loss_func": loss_func and observed}, *args, **kwargs)


def _tell_what_is_left(context: Context, config: Any, ranks: int, has_losses: bool) -> None:
    if ranks > 1:
        context.note(
            "the loss function returns no token count, so under calculate_per_token_loss the main "
            f"loss is summed over the {ranks} DP x CP ranks, not averaged; it must allow for that",
            log=True,
        )
    if has_losses and getattr(config, "cuda_graph_impl", None) not in (None, "none"):
        context.give_up(
            "a CUDA graph may keep an auxiliary loss multiplied by its tokens; return a token count"
        )


def _average(
    context: Context,
    activation: Any,
    loss: str,
    own_scale: str | None,
    tokens: Callable[[_Step], Any],
) -> Any:
    """`tokens` gives the count that the loss was multiplied by, or `None` if that is unknown.

    A trainer that sets the config's `own_scale` normalises this loss itself.
    """

    def factor() -> Any:
        if (step := _step) is None or step.form.has_count:
            return None
        if own_scale and getattr(step.config, own_scale, None):
            return None
        if not step.form.is_without_count(context):
            return None
        if (count := tokens(step)) is None:
            context.give_up(f"{loss} stays multiplied by a token count that we cannot tell")
            return None
        context.note(f"averaged {loss} over the micro-batches (removed x tokens)", log=True)
        return 1 / ((count.clamp(min=1) if hasattr(count, "clamp") else count) * step.micro_batches)

    if "LossAutoScaler" in type(activation.grad_fn).__name__:
        scale_attached_loss(context, activation, factor)
    return activation


def _router_loss(
    kind: str, context: Context, wrapped: Any, router: Any, *args: Any, **kwargs: Any
) -> Any:
    is_z_loss = kind == _router.Z_LOSS
    is_in_use = router.config.moe_z_loss_coeff if is_z_loss else kind in router.routing_type
    if not (is_in_use and router.config.calculate_per_token_loss):
        return wrapped(router, *args, **kwargs)
    activation = (shared := _router.Tokens()).counting(router, wrapped, router, *args, **kwargs)
    given = arguments(wrapped, router, *args, **kwargs)
    if activation is given["logits" if is_z_loss else "probs"]:
        return activation
    rows, mask = activation.shape[0], given.get("padding_mask")

    def tokens(_: _Step) -> Any:
        group = router.tp_cp_group
        if is_z_loss:
            return _router.summed_over(
                group, _router.z_loss_tokens(rows, mask, router.weight.device)
            )
        if kind != "global_aux_loss" or shared.counted is None:
            return shared.counted
        return shared.counted * group.size() / router.tp_dp_cp_group.size()  # of one replica

    return _average(context, activation, kind, "moe_grad_scale_func", tokens)


def _mtp_loss(context: Context, wrapped: Any, hidden_states: Any, loss: Any) -> Any:
    attached = wrapped(hidden_states, loss)
    if attached.grad_fn is None or not loss.requires_grad:
        return attached
    node = attached.grad_fn.next_functions[-1][0]  # not `loss`, which another patch may replace

    def tokens(step: _Step) -> Any:
        if (formula := _mtp.formula_of(node)) is None or formula.count is not None:
            return None
        own = formula.mask.sum() * (1 if formula.ratio is None else formula.ratio)
        return _mtp.summed_over(step.cp_group, own)[0]

    return _average(context, attached, "the MTP loss", "mtp_grad_scale_func", tokens)


def _indexer_loss(context: Context, wrapped: Any, output: Any, loss: Any) -> Any:
    if (own := _dsa.tokens.get()) == 0:
        return wrapped(output, loss)
    return _average(
        context,
        wrapped(output, loss),
        "the indexer's loss",
        None,
        lambda step: own and own * step.config.context_parallel_size,
    )


PATCH = Patch(
    name="aux_loss_without_count",
    fault="The router's, MTP's and the indexer's losses are multiplied by the number of tokens",
    trigger="Per-token loss with a loss function that returns no token count",
    symptom=Symptom(
        ("factor", "direction"),
        needs=("per-token loss", "aux loss|z-loss|indexer loss|MTP"),
        tensors=("*.router.*", "*.indexer.*", "*mtp.*"),
    ),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/verl-project/verl/pull/6836",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.21.0"),
    examine=_examine,
    hooks=(
        _schedule.hook(_calc_loss),
        *(
            _router.hook(kind, functools.partial(_router_loss, kind), optional=True)
            for kind in (*_router.BALANCING_LOSSES, _router.Z_LOSS)
        ),
        Hook(_mtp.MODULE, f"{_mtp.SCALER}.apply", _mtp_loss, optional=True),
        _dsa.counting_hook(optional=True),
        Hook(_dsa.MODULE, f"{_dsa.SCALER}.apply", _indexer_loss, optional=True),
    ),
)
