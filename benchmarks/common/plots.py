"""Saves the plots that the docs show."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"


def save_plot(figure: Figure, name: str, machine: str) -> None:
    """The first panel gives the legend. The same figures give the same file."""
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5)
    figure.suptitle(machine, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})
