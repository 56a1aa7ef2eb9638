"""mcore-bridge cannot build Gemma 4 on the base stack's transformers."""

from mcore_gradfix.harness.layout import Layout

from ..measured import Measured, Patches
from ..shrunk import shrunk_job
from ..whole_model import on_layout


def gemma4_norm_tp_average(patches: Patches) -> Measured:
    layout = Layout(2, sp=True)
    with shrunk_job("gemma4", layout) as job:
        return on_layout(job, layout, patches)
