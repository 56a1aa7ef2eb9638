"""Gated delta net gathers the sequence, and turns SP off on its linears for each forward."""

from types import SimpleNamespace
from typing import Any

from mcore_gradfix.patching import Context, mentions, target

SWITCH_OFF, _SWITCH_BACK = "_set_linear_sequence_parallel", "_restore_linear_sequence_parallel"
_UNTAG = "_force_sequence_parallel_off"


def untags_its_linears(module: str, forward: str) -> bool:
    """Whether `forward` uses a helper that takes the tag off a parameter of `in_proj`."""
    import torch

    if not mentions(target(module, forward), _UNTAG):
        return False
    weight = torch.nn.Parameter(torch.empty(0, device="cpu"))
    vars(weight).update(sequence_parallel=True)
    target(module, _UNTAG)(SimpleNamespace(in_proj=torch.nn.ParameterList([weight])))
    return not vars(weight)["sequence_parallel"]


def linears_on_whole_sequence(context: Context, model: Any) -> set[Any]:
    """Which linears those are is asked of the switch that it uses."""
    linears: set[Any] = set()
    for module in model.modules():
        if not hasattr(module, SWITCH_OFF):
            continue
        forwards = (vars(cls).get("forward") for cls in type(module).__mro__)
        if hasattr(module, _SWITCH_BACK) and any(mentions(f, SWITCH_OFF) for f in forwards):
            switched = getattr(module, SWITCH_OFF)(False)
            getattr(module, _SWITCH_BACK)(switched)
            linears.update(linear for linear, _ in switched)
        elif module.config.sequence_parallel and any(p.requires_grad for p in module.parameters()):
            context.give_up(
                f"cannot tell whether {type(module).__name__} runs on the whole sequence, "
                "so its replicated parameters may get TP times their gradient"
            )
    return linears
