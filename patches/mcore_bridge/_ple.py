"""The two forms of Qwen4-Exp's PLE layer under sequence parallelism. Each has its own fault."""

from mcore_gradfix.patching import Unsupported, first_changed

MODULE, LAYER = "mcore_bridge.model.modules.ple", "Qwen4ExpTextPLELayer"

_ON_THE_WHOLE_SEQUENCE = {
    "Qwen4ExpTextPLELayer.__init__": "b176c8f9f8",
    "Qwen4ExpTextPLELayer.forward": "4cadd00718-b29db5 9621b80254-b29db5",
    "Qwen4ExpTextPLELayer._forward_impl": "efd464f87f",
    "Qwen4ExpTextPLELayer.compute": "ac6b2e1f24",
}
_ON_OWN_TOKENS = {
    "Qwen4ExpTextPLELayer.__init__": "755f767993",
    "Qwen4ExpTextPLELayer.forward": "69fb5e905a",
    "Qwen4ExpTextPLELayer._forward_windowed": "ab850f79d7-792e2b",
    "Qwen4ExpTextPLELayer._compute_piece": "07bb13c6f4",
    "Qwen4ExpTextPLELayer._mix": "06b9e83052",
    "Qwen4ExpTextNGramEmbedding.__init__": "6f62befef2-547495",
    "Qwen4ExpTextNGramEmbedding.forward": "cb58215b42",
}


def runs_on_the_whole_sequence() -> bool:
    """Or else on each rank's own tokens. Any third form is unsupported."""
    if first_changed(MODULE, _ON_THE_WHOLE_SEQUENCE) is None:
        return True
    if first_changed(MODULE, _ON_OWN_TOKENS) is None:
        return False
    raise Unsupported(f"{LAYER} is not the code in which the fault was measured")
