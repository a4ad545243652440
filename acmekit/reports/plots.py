"""One figure for each curve, with a line and a band for each group."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from acmekit.reports.groups import Group

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_LABEL_WIDTH = 60
STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "svg.hashsalt": "acmekit",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def line_style(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def keys_of(groups: Sequence[Group]) -> list[tuple[str, str]]:
    return list(dict.fromkeys(key for group in groups for run in group.runs for key in run.curves))


def draw(axes: Any, groups: Sequence[Group], key: tuple[str, str], legend: bool) -> None:
    lines, labels = [], []
    for index, group in enumerate(groups):
        if band := group.band(key):
            (x, values), (colour, dashes) = band, line_style(index)
            lines += axes.plot(x, values.iqm, color=colour, linestyle=dashes, marker="o" * (len(x) < 4))
            axes.fill_between(x, values.low, values.high, color=colour, alpha=0.18, linewidth=0)
            labels.append(textwrap.fill(group.label, _LABEL_WIDTH, max_lines=6))
    axes.set(title=key[0], xlabel=key[1])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if legend:
        axes.legend(lines, labels, fontsize=7, frameon=False)


def render(groups: Sequence[Group], key: tuple[str, str], kind: str, legend: bool) -> bytes:
    """`kind` is "png" or "svg"."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure, content = Figure((4.4, 3.0), layout="constrained"), io.BytesIO()
        draw(figure.add_subplot(), groups, key, legend)
        figure.savefig(content, format=kind, dpi=160, metadata={"Date": None} if kind == "svg" else None)
    return content.getvalue()
