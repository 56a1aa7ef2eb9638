"""Save a plot beside the pages of `docs/benchmarks/`."""

import matplotlib
from matplotlib.figure import Figure

from .results import ROOT

FOLDER = ROOT / "docs" / "benchmarks"


def save_plot(name: str, figure: Figure) -> None:
    # Text stays text, and ids stay the same, so the file is small and changes only with the data.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(FOLDER / f"{name}.svg", facecolor="white", metadata={"Date": None})
