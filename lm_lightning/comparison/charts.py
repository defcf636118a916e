"""The report's pictures. Each arm has one style of line in all of them."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lm_lightning.errors import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")  # safe for colour blindness
DASHES = ("-", "--", ":", "-.")
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "axes.grid": True, "grid.color": "#e6eaef"}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.useoffset": False}


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """A figure with a row of panels."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.2 * count, 3.4), layout="constrained")
        return figure, [figure.add_subplot(1, count, place + 1) for place in range(count)]


def style(names: list[str], name: str) -> dict[str, Any]:
    dashes, colour = divmod(names.index(name), len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[dashes % len(DASHES)], "label": printable(name)}


def label(axes: Axes, x_title: str, y_title: str, log_base: int | None = None) -> None:
    axes.set(xlabel=x_title, ylabel=y_title)
    if log_base:
        axes.set_xscale("log", base=log_base)
    if log_base == 10:  # a ladder may span less than a decade, which would leave no tick
        axes.set_xticks([float(f"{x:.2g}") for x in np.geomspace(*axes.get_xlim(), 6)[1:-1]])
        axes.minorticks_off()
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 2000 else "{x:g}")


def add_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    names = [name if len(name) <= 50 else f"{name[:20]}…{name[-29:]}" for name in lines]
    columns = max(1, int(figure.get_figwidth() * 11 // (max(map(len, names), default=0) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(names) // columns))
    with matplotlib.rc_context(STYLE):  # the space keeps a name that starts with `_` from being hidden
        labels = [f" {name}" for name in names]
        figure.legend(lines.values(), labels, loc="outside upper left", ncols=columns, frameon=False)
    return figure


def svg(figure: Figure) -> str:
    """An <svg> element. Its text stays text, so the browser's fonts draw any script that matplotlib's lack."""
    text = io.StringIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
