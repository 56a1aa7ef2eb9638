"""Draw how far the weights of each saved run are from one rank's."""

import statistics
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..results import ROOT
from . import saved
from .cases import CASES, CONTROL, PATCHED, UNPATCHED
from .saved import SNAPSHOT_EVERY, Figures

_STYLES: dict[str, dict[str, Any]] = {
    UNPATCHED: {"color": "#d55e00", "label": "Unpatched"},
    PATCHED: {"color": "#0072b2", "label": "Patched"},
    CONTROL: {"color": "black", "linestyle": ":", "label": "One rank, rounded otherwise"},
}


def draw() -> None:
    figure = Figure(figsize=(9.6, 2.9), layout="constrained")
    panels = figure.subplots(1, len(CASES), sharey=True)
    for axes, (name, case) in zip(panels, CASES.items(), strict=True):
        _panel(axes, saved.load(name))
        axes.set_title(case.title)
    figure.axes[0].set_ylabel("Distance from one rank")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    # Text stays text, and ids stay the same, so the file is small and changes only with the data.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "training"}):
        figure.savefig(ROOT / "docs" / "training.svg", facecolor="white", metadata={"Date": None})


def _panel(axes: Axes, figures: Figures) -> None:
    for run, style in _STYLES.items():
        by_moment = [*zip(*(seed[run]["distance"] for seed in figures["seeds"]), strict=True)]
        steps = [SNAPSHOT_EVERY * (moment + 1) for moment in range(len(by_moment))]
        axes.plot(steps, [*map(statistics.fmean, by_moment)], **style)
        band = [*map(min, by_moment)], [*map(max, by_moment)]
        axes.fill_between(steps, *band, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="Step", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
