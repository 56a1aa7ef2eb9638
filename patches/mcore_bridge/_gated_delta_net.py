"""Gated delta net gathers the sequence, and turns SP off on its linears."""

from typing import Any

from mcore_gradfix.patching import Context, first_changed

MODULE = "mcore_bridge.model.modules.gated_delta_net"
_SWITCH_OFF, _SWITCH_BACK = "_set_linear_sequence_parallel", "_restore_linear_sequence_parallel"

KEEPING_THE_TAGS = {
    "GatedDeltaNet.__init__": "da301be1c3",
    "GatedDeltaNet.forward": "51174979c6 e5d7cd8976",
    "GatedDeltaNet._set_linear_sequence_parallel": "e2bfb9bab1 896c09a599",
    "GatedDeltaNet._restore_linear_sequence_parallel": "b4aa9df22d fd11155738",
}
REMOVING_THE_TAGS = {
    "GatedDeltaNet.forward": "d2b3d2606d",
    "_force_sequence_parallel_off": "1b7453e1cb",
}


def linears_on_whole_sequence(context: Context, model: Any) -> set[Any]:
    """Those that keep their tags. Which they are is asked of the switch that it uses."""
    linears: set[Any] = set()
    for module in model.modules():
        if not hasattr(module, _SWITCH_OFF):
            continue
        if first_changed(MODULE, KEEPING_THE_TAGS) is None:
            switched = getattr(module, _SWITCH_OFF)(False)
            getattr(module, _SWITCH_BACK)(switched)
            if isinstance(switched, dict):  # 1.6.2 goes by name
                linears.update(getattr(module, name) for name in switched)
            else:
                linears.update(linear for linear, _ in switched)
        elif module.config.sequence_parallel and any(p.requires_grad for p in module.parameters()):
            context.give_up(
                f"cannot tell whether {type(module).__name__} runs on the whole sequence, "
                "so its replicated parameters may get TP times their gradient"
            )
    return linears
