"""One figure for each curve, with a line and a band for each group."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from acmekit.reports.curves import RETURNS, SECONDS, CurveKey
from acmekit.reports.groups import Group, estimate

if TYPE_CHECKING:  # matplotlib is slow to import, and `acmekit status` has no use for it.
    from matplotlib.axes import Axes
    from matplotlib.typing import RcKeyType

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed")
_GREY = "#b4b4b4"
# With more groups than this, their lines could not be told apart.
MAX_STYLED = len(_COLOURS) * len(_DASHES)
MAX_PLOTS = 200
_LABEL_WIDTH = 60
_TITLE_WIDTH = 48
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


class Line(NamedTuple):
    """A group, as a report draws and names it."""

    group: Group
    label: str
    style: LineStyle

    @property
    def is_grey(self) -> bool:
        """Whether it is one of the many that are drawn behind the best."""
        return self.style.colour == _GREY


def lines_of(groups: Sequence[Group]) -> list[Line]:
    """The line of each group. Among too many, the best come first and have the colours, and the rest are grey."""
    labels = _short_labels(groups)
    order = list(range(len(groups)))
    styles = [line_style(index) for index in order]
    if len(groups) > MAX_STYLED:
        scores = [estimate(group.scores()).iqm if group.scores() else -math.inf for group in groups]
        order.sort(key=lambda index: -scores[index])
        styles[len(_COLOURS) :] = [LineStyle(_GREY, "solid")] * (len(groups) - len(_COLOURS))
    return [Line(groups[index], labels[index], style) for index, style in zip(order, styles, strict=True)]


def shared_agent(groups: Sequence[Group]) -> str | None:
    """The agent of all these groups, if they have the same."""
    agents = {run.settings["agent"] for group in groups for run in group.runs}
    return agents.pop() if len(agents) == 1 else None


def _short_labels(groups: Sequence[Group]) -> list[str]:
    """The groups' labels, without the agent if that is no difference between them."""
    agent = shared_agent(groups)
    return [group.label if group.runs[0].name else group.label.removeprefix(f"{agent} ") for group in groups]


def keys_of(groups: Sequence[Group]) -> list[CurveKey]:
    """The title and horizontal axis of every curve that one of the runs has, the most telling sections first."""
    sections = sections_of(groups)
    return [key for keys in sections.values() for key in keys]


def sections_of(groups: Sequence[Group]) -> dict[str, list[CurveKey]]:
    """Those keys by section: the returns, the learner, episodes, evaluations, the user's own tables, and the rest."""
    section_of = {key: section for group in groups for run in group.counted for key, section in run.sections.items()}
    first, last = (RETURNS, "learner", "episodes", "evaluator"), ("replay", "actors")
    own = [section for section in section_of.values() if section not in (*first, *last)]
    sections: dict[str, list[CurveKey]] = {section: [] for section in (*first, *own, *last)}
    for key, section in section_of.items():
        sections[section].append(key)
    return {section: keys for section, keys in sections.items() if keys}


def draw(axes: "Axes", lines: Sequence[Line], key: CurveKey, legend: bool) -> None:
    """Draws one curve: for each group, a line at its interquartile mean and a band over its 95% interval.

    Args:
        axes: Where to draw.
        lines: The groups of runs. One that lacks the curve is left out, and a grey one has no band.
        key: The curve's title and horizontal axis.
        legend: Whether to name the groups on the plot.
    """
    from matplotlib.ticker import EngFormatter

    coloured = sum(not line.is_grey for line in lines)
    band_alpha = min(0.18, 0.4 / coloured)  # Many bands on top of each other would hide the lines.
    handles = []
    labels = []
    for line in lines:
        band = line.group.band(key)
        if band is None:
            continue
        x, values = band
        colour, dashes = line.style
        marker = "o" if len(x) < 4 else ""  # A line through so few points is hard to see.
        if line.is_grey:
            axes.plot(x, values.iqm, color=colour, marker=marker, markersize=2, linewidth=0.6, zorder=0.5)
            continue
        handles += axes.plot(x, values.iqm, color=colour, linestyle=dashes, marker=marker)
        axes.fill_between(x, values.low, values.high, color=colour, alpha=band_alpha, linewidth=0)
        labels.append(textwrap.fill(line.label, _LABEL_WIDTH, max_lines=6))
    title, axis = key
    axes.set(title=textwrap.fill(title, _TITLE_WIDTH, max_lines=2), xlabel=axis)
    if axis != SECONDS:  # Half a second would be "500m".
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if legend:
        axes.legend(handles, labels, fontsize=7, frameon=False)


def render(lines: Sequence[Line], key: CurveKey, kind: str, legend: bool) -> bytes:
    """The content of an image file that shows one curve. `kind` is "png" or "svg", and the rest is as for `draw`."""
    import matplotlib
    from matplotlib.figure import Figure

    content = io.BytesIO()
    metadata = {"Date": None} if kind == "svg" else None  # Without a date, the same runs give the same bytes.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((4.4, 3.0), layout="constrained")
        draw(figure.add_subplot(), lines, key, legend)
        figure.savefig(content, format=kind, dpi=160, metadata=metadata)
    return content.getvalue()
