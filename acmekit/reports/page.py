"""The report as one HTML page with no scripts and no outside files, and its numbers as CSV."""

import base64
import csv
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from acmekit.reports import plots
from acmekit.reports.curves import EVALUATION, STEPS
from acmekit.reports.estimates import estimate
from acmekit.reports.groups import Group, differing
from acmekit.runs.metrics import as_text

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>acmekit report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 84rem; margin: auto; padding: 1rem }
h2 { border-top: 1px solid #ccc; padding-top: 1rem; overflow-wrap: anywhere }
.table { overflow-x: auto; margin: .6rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .9rem .25rem 0; border-bottom: 1px solid #e4e4e4 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: .5rem }
img { width: 100% }
i { display: inline-block; width: 1.6rem; margin: 0 .5rem .25rem 0 }
summary { cursor: pointer; margin: .6rem 0 }
</style>
<h1>acmekit report</h1>
<p>Runs that differ only in their seed form a group. A line is the group's interquartile mean (IQM), which is the plain
mean below four seeds, and a band is its 95% bootstrap interval. A line ends where the group's shortest run does.</p>
"""


class _Markup(str):
    """Text that is already HTML. Everything else is escaped."""


def _cell(tag: str, value: Any) -> str:
    return f"<{tag}>{value if isinstance(value, _Markup) else html.escape(str(value))}</{tag}>"


def _table(head: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["".join(_cell("th", name) for name in head), *("".join(_cell("td", each) for each in row) for row in rows)]
    return '<div class="table"><table>' + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _number(value: Any, digits: int = 2) -> str:
    return "–" if value is None else f"{value:,.{digits}f}"


def _name(index: int, group: Group) -> _Markup:
    colour, dashes = plots.line_style(index)
    return _Markup(f'<i style="border-top: 3px {dashes} {colour}"></i>{html.escape(group.label)}')


def _scores(group: Group) -> list[str]:
    if not (scores := group.scores()):
        return ["not evaluated", "–"]
    iqm, low, high = estimate(scores)
    return [_number(iqm), f"{_number(low)} to {_number(high)}" if len(scores) > 1 else "–"]


def _section(environment: str, groups: Sequence[Group]) -> str:
    names = [_name(index, group) for index, group in enumerate(groups)]
    rows = [
        [name, len(group.counted), *_scores(group), group.left_out() or "–"]
        for name, group in zip(names, groups, strict=True)
    ]
    parts = [
        _cell("h2", environment),
        _table(["Setting", "Seeds", "Latest return, IQM", "95% interval", "Runs left out"], rows),
    ]
    parts.append('<div class="plots">')
    for key in plots.keys_of(groups):
        picture = base64.b64encode(plots.render(groups, key, "svg", legend=False)).decode()
        parts.append(f'<img alt="{html.escape(" against ".join(key))}" src="data:image/svg+xml;base64,{picture}">')
    parts.append("</div>")
    if changed := differing([group.settings for group in groups]):
        rows = [[name, *(group.settings.get(name, "–") for group in groups)] for name in changed]
        parts += ["<details open><summary>Settings that differ</summary>", _table(["", *names], rows), "</details>"]
    head = ["Setting", "Seed", "Status", "Return", "Steps", "Updates", "Seconds", "Steps/s", "Directory"]
    counts = ("actor_steps", "learner_steps", "train_seconds", "steps_per_second")
    rows = [
        [name, run.seed, run.summary["status"], _number(run.summary.get("eval_return"))]
        + [_number(run.summary.get(count), 0) for count in counts]
        + ["/".join(run.path.parts[-2:])]
        for name, group in zip(names, groups, strict=True)
        for run in group.runs
    ]
    return "\n".join([*parts, "<details open><summary>Runs</summary>", _table(head, rows), "</details>"])


def as_html(sections: Mapping[str, Sequence[Group]]) -> str:
    return _HEAD + "\n".join(_section(*section) for section in sections.items()) + "\n</html>\n"


def as_csv(sections: Mapping[str, Sequence[Group]]) -> str:
    """Each group's evaluation curve, and then its latest scores."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["environment", "setting", "seeds", "actor_steps", "iqm", "low", "high", "left_out"])
    for environment, groups in sections.items():
        for group in groups:
            start = [as_text(environment), as_text(group.label), len(group.scores())]
            if band := group.band((EVALUATION, STEPS)):
                writer.writerows(
                    [*start, round(x), *map(float, rest), group.left_out()]
                    for x, *rest in zip(band[0], *band[1], strict=True)
                )
            if group.scores():
                writer.writerow([*start, "latest", *map(float, estimate(group.scores())), group.left_out()])
    return text.getvalue()
