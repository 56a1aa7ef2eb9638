"""Draw the saved runs: four panels for each case, and one figure for the README.

The loss and the norm are means of ten steps.
"""

import statistics
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..plots import save_plot
from . import saved
from .cases import CASES, CONTROL, ONE_RANK, PATCHED, RUNS, UNPATCHED
from .saved import SNAPSHOT_EVERY, Figures

_STYLES: dict[str, dict[str, Any]] = {
    ONE_RANK: {"color": "#bbbbbb", "linewidth": 4.5, "label": "One rank"},
    UNPATCHED: {"color": "#d55e00", "label": "Unpatched"},
    PATCHED: {"color": "#0072b2", "label": "Patched"},
    CONTROL: {"color": "black", "linestyle": ":", "label": "One rank, rounded otherwise"},
}
_TITLES = {
    "loss": "Loss",
    "norm": "Gradient norm",
    "drift": "Replica drift",
    "distance": "Distance from one rank",
}


def draw_all() -> None:
    for name in CASES:
        save_plot(f"training-{name}", _case(saved.load(name)))
    save_plot("training", _overview())


def _case(figures: Figures) -> Figure:
    figure = Figure(figsize=(9.6, 2.7), layout="constrained")
    for axes, quantity in zip(figure.subplots(1, len(_TITLES)), _TITLES, strict=True):
        _panel(axes, figures, quantity)
        axes.set_title(_TITLES[quantity])
    return _with_legend(figure)


def _overview() -> Figure:
    figure = Figure(figsize=(9.6, 2.9), layout="constrained")
    for axes, (name, case) in zip(
        figure.subplots(1, len(CASES), sharey=True), CASES.items(), strict=True
    ):
        _panel(axes, saved.load(name), "distance")
        axes.set_title(case.title)
    figure.axes[0].set_ylabel("Distance from one rank")
    return _with_legend(figure)


def _panel(axes: Axes, figures: Figures, quantity: str) -> None:
    is_each_step = quantity in ("loss", "norm")
    for run in RUNS:
        curves = [seed[run][quantity] for seed in figures["seeds"] if quantity in seed[run]]
        if not curves or (run == CONTROL and quantity != "distance"):
            continue
        by_moment = [*zip(*(map(_means, curves) if is_each_step else curves), strict=True)]
        steps = [SNAPSHOT_EVERY * (moment + 1) for moment in range(len(by_moment))]
        axes.plot(steps, [*map(statistics.fmean, by_moment)], **_STYLES[run])
        if not is_each_step:
            band = [*map(min, by_moment)], [*map(max, by_moment)]
            axes.fill_between(steps, *band, color=_STYLES[run]["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="Step", yscale="log" if quantity == "distance" else "linear")
    if quantity == "drift":
        axes.set_ylim(-0.04, 1)
    axes.spines[["top", "right"]].set_visible(False)


def _means(curve: list[float]) -> list[float]:
    starts = range(0, len(curve), SNAPSHOT_EVERY)
    return [statistics.fmean(curve[start : start + SNAPSHOT_EVERY]) for start in starts]


def _with_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure
