"""Normalise the MTP loss by the token counts of all CP ranks, as megatron-core 0.21 does.

Each rank uses its own counts, so a token's weight depends on where the sequence was cut. A rank's
weight can be zero, so its loss cannot be rescaled: it is rebuilt from its parts. That adds one
small all-reduce for each MTP layer.

A coefficient that was tuned at CP=1 carries over. One that was tuned under CP with uneven masks has
no exact equivalent. The patch stops a job with `hybrid_context_parallel` that it would change.
"""

import importlib
import weakref
from collections.abc import Callable
from typing import Any

from mcore_gradfix.patching import (
    Context,
    Examination,
    Harm,
    Hook,
    Patch,
    Releases,
    Symptom,
    defined,
    target,
)
from mcore_gradfix.patching.examination import Answer

from . import _mtp, _mtp_trial
from ._copies import gravest

_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
_OF_0_16, _OF_THE_BRIDGE = "megatron.core.models.gpt.gpt_model", "mcore_bridge.model.gpt_model"
_POSTPROCESS = "GPTModel._postprocess"
_CP_BY_BATCH = ("hybrid_context_parallel", "dynamic_context_parallel")

# The model that last computed its tokens' losses, and those, until they are attached.
_latest: tuple[Callable[[], Any], Any] | None = None


def _examine() -> Examination:
    copies = [(_mtp.MODULE, "process_mtp_loss")]
    if target(*copies[0]) is None:
        importlib.import_module(_OF_0_16)
        copies = [(_OF_0_16, _POSTPROCESS)]
    if target(_OF_THE_BRIDGE, _POSTPROCESS):
        copies.append((_OF_THE_BRIDGE, _POSTPROCESS))
    functions = (defined(*each) for each in copies)
    return gravest(
        *(_mtp_trial.finding_for(each.__code__, each.__globals__["__name__"]) for each in functions)
    )


def _compute_losses(_: Context, wrapped: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    global _latest
    result = wrapped(model, *args, **kwargs)
    if getattr(model.config, "mtp_num_layers", None):
        _latest = weakref.ref(model), result[0] if isinstance(result, tuple) else result
    return result


def _attach(context: Context, wrapped: Any, hidden_states: Any, loss: Any) -> Any:
    global _latest
    import torch
    from megatron.core import parallel_state

    losses: Any
    (reference, losses), _latest = _latest or (lambda: None, None), None
    model = reference()
    group = getattr(model, "cp_group", None)
    if group is None:
        group = parallel_state.get_context_parallel_group(check_initialized=False)
    if model is not None and not losses.requires_grad:
        return wrapped(hidden_states, loss)
    is_by_batch = any(getattr(getattr(model, "config", None), flag, False) for flag in _CP_BY_BATCH)
    has_cp = is_by_batch or (group is not None and group.size() > 1)
    if not has_cp or not torch.is_grad_enabled():
        return wrapped(hidden_states, loss)
    answer = _mtp_trial.finding_for_caller().answer
    if answer is Answer.FIXED:
        return wrapped(hidden_states, loss)
    formula = _mtp.formula_of(loss.grad_fn) if answer is Answer.FAULTY else None
    if formula is None or formula.losses is not getattr(losses, "grad_fn", None):
        context.give_up(
            "the MTP loss is computed by unknown code, so it may change with the CP size"
        )
        return wrapped(hidden_states, loss)
    if formula.ratio is None and formula.count is None:
        return wrapped(hidden_states, loss)  # as in 0.16 under per-token loss: no layout changes it
    if is_by_batch:
        context.stop(
            "each batch has its own CP group, and the MTP loss changes with that group's size. "
            "Use a fixed CP size, or megatron-core 0.21"
        )
        return wrapped(hidden_states, loss)

    context.note("normalised the MTP loss by the tokens of all CP ranks (was uneven)", log=True)
    return wrapped(
        hidden_states, formula.constant * (formula.mask * losses) * _weight(formula, group)
    )


def _weight(formula: _mtp.Formula, group: Any) -> Any:
    """A count that `roll_tensor` took over all the ranks, which no trial sees, stays as it is."""
    import torch

    own = formula.mask.sum()
    if formula.ratio is not None:  # the main loss's tokens over this loss's
        main, tokens = _mtp.summed_over(group, formula.ratio * own.clamp(min=1), own)
        return main / tokens.clamp(min=1)
    foreign, tokens = _mtp.summed_over(group, formula.count.clamp(min=1) != own.clamp(min=1), own)
    # Without per-token loss, gradients are averaged over the CP ranks afterwards.
    return torch.where(foreign > 0, 1 / formula.count, group.size() / tokens.clamp(min=1))


PATCH = Patch(
    name="mtp_loss_tokens",
    fault="The MTP loss is normalised by each CP rank's own token count",
    trigger="Multi-token prediction with CP > 1, in megatron-core or mcore-bridge",
    symptom=Symptom(("factor", "direction"), needs=("CP", "MTP")),
    harm=Harm.REWEIGHTED_LOSS,
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    examine=_examine,
    hooks=(
        Hook(
            _LANGUAGE_MODULE,
            "LanguageModule.compute_language_model_loss",
            _compute_losses,
            takes=("labels", "logits"),
        ),
        Hook(_mtp.MODULE, f"{_mtp.SCALER}.apply", _attach),
    ),
)
