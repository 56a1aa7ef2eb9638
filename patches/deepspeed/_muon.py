"""Which jobs train with DeepSpeed's Muon."""

from typing import Any

from mcore_gradfix.frameworks.deepspeed import is_muon

KERNEL_MODULE = "deepspeed.runtime.zero.muon.original_muon"
FIRST, FIRST_SOUND = "0.17.6", "0.19.8"
"""The first release that has Muon, and the first in which every ZeRO stage runs it."""
UPGRADE = f"Upgrade to DeepSpeed {FIRST_SOUND} or later"


def matrices(engine: Any) -> list[Any]:
    """The weights that Muon updates. Adam has the rest."""
    if not is_muon(vars(engine).get("basic_optimizer")):
        return []
    trained = (each for each in engine.module.parameters() if each.requires_grad)
    return [each for each in trained if getattr(each, "use_muon", False)]
