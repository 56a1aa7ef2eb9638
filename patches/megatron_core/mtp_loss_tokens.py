"""Normalise the MTP loss by the token counts of all CP ranks, as megatron-core 0.21 does.

Each rank uses its own counts, so a token's weight depends on where the sequence was cut.

The formula sits inside long functions, in megatron-core and in copies such as mcore-bridge's,
and a rank's weight can be zero, so its result cannot be rescaled. All of them end by calling
`MTPLossAutoScaler.apply`, where the parts of the formula are read from the caller's variables.
"""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from mcore_gradfix.patching import Context, Hook, Patch, Releases

_SCALER = "MTPLossAutoScaler"
_PARTS = ("mtp_loss", "mtp_loss_scale", "num_tokens")
_MAIN_TOKENS = "original_num_tokens"


def _attach(context: Context, wrapped: Any, hidden_states: Any, loss: Any) -> Any:
    caller = _caller()
    if caller is not None and "all_reduce" in caller.f_code.co_names:
        return wrapped(hidden_states, loss)  # it has the fix
    variables = caller.f_locals if caller else {}
    group = _cp_group(variables)
    if group is None or group.size() == 1:
        return wrapped(hidden_states, loss)
    config = _setting(variables, "config")
    if config is None or not all(name in variables for name in _PARTS):
        context.warn("the MTP loss is computed by unknown code, so it may change with the CP size")
        return wrapped(hidden_states, loss)
    if config.calculate_per_token_loss and _MAIN_TOKENS not in variables:
        return wrapped(hidden_states, loss)  # 0.16 uses no count here, which no layout changes

    token_losses, scale, tokens = (variables[name] for name in _PARTS)
    main_tokens, tokens = _summed_over(group, variables.get(_MAIN_TOKENS, tokens), tokens)
    # Without per-token loss, gradients are averaged over the CP ranks afterwards.
    numerator = main_tokens if config.calculate_per_token_loss else group.size()
    context.note("normalised the MTP loss by the tokens of all CP ranks (was uneven)", log=True)
    return wrapped(hidden_states, scale * token_losses * (numerator / tokens.clamp(min=1)))


def _caller() -> FrameType | None:
    """The nearest function that names the scaler, past our wrapper and anyone else's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _SCALER not in frame.f_code.co_names:
        frame = frame.f_back
    return frame


def _setting(variables: Mapping[str, Any], name: str) -> Any:
    return variables.get(name, getattr(variables.get("self"), name, None))


def _cp_group(variables: Mapping[str, Any]) -> Any:
    from megatron.core import parallel_state

    of_this_batch = getattr(variables.get("packed_seq_params"), "cp_group", None)
    given = of_this_batch or _setting(variables, "cp_group")
    return given or parallel_state.get_context_parallel_group(check_initialized=False)


def _summed_over(group: Any, *counts: Any) -> Any:
    import torch

    totals = torch.stack([count.detach().float() for count in counts])
    torch.distributed.all_reduce(totals, group=group)
    return totals


PATCH = Patch(
    name="mtp_loss_tokens",
    fault="The MTP loss is normalised by each CP rank's own token count",
    trigger="Multi-token prediction with CP > 1, in megatron-core or mcore-bridge",
    upstream=("https://github.com/NVIDIA/Megatron-LM/issues/7452",),
    package="megatron-core",
    affected=Releases("0.16.0", "0.20.1"),
    hooks=(Hook("megatron.core.transformer.multi_token_prediction", f"{_SCALER}.apply", _attach),),
)
