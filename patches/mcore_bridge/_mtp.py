"""mcore-bridge moved its multi-token prediction to another module in 1.8."""

import sys

from mcore_gradfix.patching import Unsupported

PACKAGE = "mcore_bridge.model"
OLD, NEW = f"{PACKAGE}.modules.mtp_layer", f"{PACKAGE}.mtp"


def probe() -> None:
    if OLD not in sys.modules and NEW not in sys.modules:
        raise Unsupported(f"neither {OLD} nor {NEW} exists")
