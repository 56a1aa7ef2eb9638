"""Draw how each fault grows with TP, from the saved figures."""

import math
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mcore_gradfix.rigs.catalogue.common import TP_SIZES

from ..plots import save_plot
from . import saved

_COLUMNS = 4
_LINES: dict[tuple[str, str], dict[str, Any]] = {
    ("off", "gradient"): {"color": "#d55e00", "marker": "o"},
    ("off", "norm"): {"color": "#0072b2", "marker": "s", "linestyle": "--", "markersize": 3},
    ("on", "gradient"): {"color": "#009e73", "linewidth": 4, "alpha": 0.4, "zorder": 1},
    ("on", "norm"): {"color": "black", "linewidth": 1, "linestyle": ":"},
}


def draw_growth() -> None:
    with matplotlib.rc_context({"font.size": 9}):
        save_plot("correctness-growth", _growth())


def _growth() -> Figure:
    cases = saved.growth()
    rows = math.ceil((len(cases) + 1) / _COLUMNS)  # the legend takes a place too
    figure = Figure(figsize=(8.8, 2.1 * rows), layout="constrained")
    for place, (name, pairs) in enumerate(cases.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        for (state, quantity), style in _LINES.items():
            ratios = [getattr(pair, state).ratio(quantity) for pair in pairs]
            axes.plot(TP_SIZES, ratios, label=f"Patch {state}: {quantity}", clip_on=False, **style)
        axes.set(title=name, xlabel="TP", xticks=TP_SIZES, ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.add_subplot(rows, _COLUMNS, len(cases) + 1)
    legend.set_axis_off()
    legend.legend(*axes.get_legend_handles_labels(), loc="center", frameon=False)
    figure.supylabel("Ratio to the reference")
    return figure
