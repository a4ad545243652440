"""One figure for each curve, with a line and a band for each group."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from acmekit.reports.curves import CurveKey
from acmekit.reports.groups import Group

if TYPE_CHECKING:  # Older versions of matplotlib lack this name.
    from matplotlib.typing import RcKeyType

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_LABEL_WIDTH = 60
STYLE: "dict[RcKeyType, object]" = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "svg.hashsalt": "acmekit",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


class LineStyle(NamedTuple):
    """The look of a group's line, in words that both matplotlib and CSS know."""

    colour: str
    dashes: str


def line_style(index: int) -> LineStyle:
    """The style of the group at this position. Once the colours run out, they repeat with other dashes."""
    repeat, colour = divmod(index, len(_COLOURS))
    return LineStyle(_COLOURS[colour], _DASHES[repeat % len(_DASHES)])


def keys_of(groups: Sequence[Group]) -> list[CurveKey]:
    """The title and horizontal axis of every curve that one of the runs has, in order of first appearance."""
    keys: list[CurveKey] = []
    for group in groups:
        for run in group.runs:
            keys.extend(run.curves)
    return list(dict.fromkeys(keys))


def draw(axes: Axes, groups: Sequence[Group], key: CurveKey, legend: bool) -> None:
    """Draws one curve: for each group, a line at its interquartile mean and a band over its 95% interval.

    Args:
        axes: Where to draw.
        groups: The groups of runs. One that lacks the curve is left out.
        key: The curve's title and horizontal axis.
        legend: Whether to name the groups on the plot.
    """
    lines = []
    labels = []
    for index, group in enumerate(groups):
        band = group.band(key)
        if band is None:
            continue
        x, values = band
        colour, dashes = line_style(index)
        marker = "o" if len(x) < 4 else ""  # A line through so few points is hard to see.
        lines += axes.plot(x, values.iqm, color=colour, linestyle=dashes, marker=marker)
        axes.fill_between(x, values.low, values.high, color=colour, alpha=0.18, linewidth=0)
        labels.append(textwrap.fill(group.label, _LABEL_WIDTH, max_lines=6))
    title, axis = key
    axes.set(title=title, xlabel=axis)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if legend:
        axes.legend(lines, labels, fontsize=7, frameon=False)


def render(groups: Sequence[Group], key: CurveKey, kind: str, legend: bool) -> bytes:
    """The content of an image file that shows one curve. `kind` is "png" or "svg", and the rest is as for `draw`."""
    content = io.BytesIO()
    metadata = {"Date": None} if kind == "svg" else None  # Without a date, the same runs give the same bytes.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((4.4, 3.0), layout="constrained")
        draw(figure.add_subplot(), groups, key, legend)
        figure.savefig(content, format=kind, dpi=160, metadata=metadata)
    return content.getvalue()
