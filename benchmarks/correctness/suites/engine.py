"""Transformer Engine's fault."""

from mcore_gradfix.harness.layout import Layout
from rigs.gpt import all_to_all_job

from ..measured import Measured, Patches
from ..whole_model import on_layout

_SINKS = all_to_all_job("learnable")


def sink_cp_grad(patches: Patches) -> Measured:
    return on_layout(_SINKS, Layout(cp=2), patches)
