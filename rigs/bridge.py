"""Pieces for a test that builds its own model through mcore-bridge, and adapts it."""

from typing import Any

from mcore_bridge import get_mcore_model
from torch import nn

from mcore_gradfix.harness.language_model import model_config, module_names
from mcore_gradfix.harness.layout import Layout


def build_model(hf_config: Any, layout: Layout, **overrides: Any) -> Any:
    (model,) = get_mcore_model(model_config(hf_config, layout, **overrides))
    return model


def linear_layers(model: nn.Module) -> list[str]:
    return module_names(model, ["all-linear"])
