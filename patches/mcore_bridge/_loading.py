"""What mcore-bridge has loaded from a Hugging Face folder, before `apply()` or after."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from mcore_gradfix.patching import live_instances, target

MODULE = "mcore_bridge.bridge.gpt_bridge"


@contextlib.contextmanager
def loaded_tensors(bridge: Any) -> Iterator[Mapping[str, Any]]:
    """Lazily, by name. There are none if it has loaded no folder, or if that is gone."""
    if (folder := getattr(bridge, "_source_model_dir", None)) is None:
        yield {}
        return
    with target(MODULE, "SafetensorLazyLoader")(folder) as loader:
        yield loader.get_state_dict()


def loaded_before(model_type: str) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """For a patch that catches up: each bridge of this type, with the tensors that it loaded."""
    for bridge in live_instances(target(MODULE, "GPTBridge")):
        if getattr(bridge, "model_type", None) == model_type:
            with loaded_tensors(bridge) as tensors:
                yield bridge, tensors
