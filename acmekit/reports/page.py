"""Writes a report: one HTML page with no scripts and no outside files, its numbers as CSV, and its plots as files."""

import base64
import html
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from csv import writer as csv_writer
from pathlib import Path

import numpy as np

from acmekit.errors import UsageError
from acmekit.reports import plots
from acmekit.reports.curves import EVALUATION, RETURNS, STEPS, CurveKey
from acmekit.reports.groups import Group, differing, estimate, find_runs, group_runs
from acmekit.runs.directory import require_ending, write_output
from acmekit.runs.metrics import as_text
from acmekit.settings import spelled

Place = str | os.PathLike[str]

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
td:not(:first-child) { white-space: nowrap }
@media (max-width: 30rem) {
  table { font-size: 12px }
  th, td { padding-right: .4rem }
}
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: .5rem }
img { width: 100% }
i { display: inline-block; width: 1.6rem; margin: 0 .5rem .25rem 0 }
summary { cursor: pointer; margin: .6rem 0; font-weight: 600 }
p { overflow-wrap: anywhere }
.key { display: flex; flex-wrap: wrap; gap: .1rem 1.2rem; margin: 0; font-size: 13px }
td span { display: block; min-width: 6rem; padding-left: 2.1rem; text-indent: -2.1rem }
</style>
<h1>acmekit report</h1>
<p>Runs that differ only in their seed form a group, unless --name or --group-by says otherwise. A line is the group's
interquartile mean (IQM), which is the plain mean below four seeds, and a band is its 95% bootstrap interval. A line
ends where the group's shortest run does. A tag that starts with text- stands for a text argument,
unless --show names it.</p>
"""
_HEADINGS = {
    RETURNS: "Returns",
    "learner": "Learner",
    "episodes": "Training episodes",
    "evaluator": "Evaluations",
    "callbacks": "Callbacks",
    "replay": "Speed and replay",
    "actors": "Actors",
}


def report(
    runs: Place | Iterable[Place],
    out: Place = "report.html",
    *,
    group_by: str | Sequence[str] = (),
    show: str | Sequence[str] = (),
    csv: Place | None = None,
    plots: Place | None = None,
    format: str = "png",
) -> Path:
    """Writes the report of some runs, as `acmekit report` does.

    Args:
        runs: A run, a folder that holds runs, a result of `run`, or a list of these.
        out: The page.
        group_by: Pools the runs that agree in these settings, whatever else differs.
        show: Arguments of environments, wrappers or networks whose text is no secret, and is shown in place of a tag.
        csv: A file for each group's returns, with their intervals.
        plots: A folder for each plot as a file.
        format: Of those files, "png" or "svg".

    Returns:
        The page's path.
    """
    require_ending(os.fspath(out), spelled("out"), ".html", ".htm")
    require_ending(os.fspath(csv or ".csv"), spelled("csv"), ".csv")
    if format not in ("png", "svg"):
        raise UsageError(f"format must be png or svg, but it is {format!r:.80}.")
    entries = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not entries:
        raise UsageError("there are no runs to report on.\nGive a run, or a folder of runs.")
    sections = group_runs(find_runs(entries), _names(group_by), _names(show))
    if csv:
        write_output(Path(csv), _as_csv(sections).encode(errors="replace"))
    written = write_output(Path(out), _as_html(sections).encode(errors="replace"))
    if plots:
        _write_plots(sections, Path(plots), format)
    return written


def _names(given: str | Sequence[str]) -> list[str]:
    return (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()


def _write_plots(sections: Mapping[str, Sequence[Group]], folder: Path, kind: str) -> None:
    number = 0
    for environment, groups in sections.items():
        lines = plots.lines_of(groups)
        for key in plots.keys_of(groups)[: plots.MAX_PLOTS]:
            number += 1
            words = re.sub(r"\W+", "-", " ".join([environment[-40:], *key]).lower()).strip("-")[:100]
            write_output(folder / f"{number:02}-{words}.{kind}", plots.render(lines, key, kind, legend=True))


class _Markup(str):
    """Text that is already HTML. Everything else is escaped."""


def _element(tag: str, value: object) -> str:
    content = value if isinstance(value, _Markup) else html.escape(str(value))
    return f"<{tag}>{content}</{tag}>"


def _table_row(tag: str, values: Iterable[object]) -> str:
    cells = "".join(_element(tag, value) for value in values)
    return f"<tr>{cells}</tr>\n"


def _table(head: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    body = "".join(_table_row("td", row) for row in rows)
    return f'<div class="table"><table>{_table_row("th", head)}{body}</table></div>'


def _details(title: str, content: str, is_open: bool = True) -> str:
    return f"<details{' open' if is_open else ''}><summary>{html.escape(title)}</summary>\n{content}\n</details>"


def _number(value: float | np.ndarray | None, digits: int = 2) -> str:
    return "–" if value is None else f"{value:,.{digits}f}"


def _name(line: plots.Line) -> _Markup:
    """The group's label, after a sample of its line in the plots."""
    colour, dashes = line.style
    return _Markup(f'<span><i style="border-top: 3px {dashes} {colour}"></i>{html.escape(line.label)}</span>')


def _score_cells(group: Group) -> list[str]:
    scores = group.scores()
    if not scores:
        return ["not evaluated", "–"]
    iqm, low, high = estimate(scores)
    interval = f"{_number(low)} to {_number(high)}" if len(scores) > 1 else "–"
    return [_number(iqm), interval]


def _scores_table(names: Sequence[_Markup], groups: Sequence[Group]) -> str:
    rows = []
    for name, group in zip(names, groups, strict=True):
        rows.append([name, len(group.counted), *_score_cells(group), group.left_out() or "–"])
    return _table(["Setting", "Seeds", "Latest return, IQM", "95% interval", "Runs left out"], rows)


def _plots(lines: Sequence[plots.Line], keys: Sequence[CurveKey]) -> str:
    """A key to the colours, and the plots."""
    names = [_name(line) for line in lines if not line.is_grey]
    parts = [f'<p class="key">{" ".join(names)}</p>', '<div class="plots">']
    for key in keys:
        description = html.escape(" against ".join(key))
        picture = base64.b64encode(plots.render(lines, key, "svg", legend=False)).decode()
        parts.append(f'<img alt="{description}" src="data:image/svg+xml;base64,{picture}">')
    return "\n".join([*parts, "</div>"])


def _all_plots(lines: Sequence[plots.Line], groups: Sequence[Group]) -> list[str]:
    parts = []
    every_key = plots.keys_of(groups)
    shown = set(every_key[: plots.MAX_PLOTS])
    for section, keys in plots.sections_of(groups).items():
        if keys := [key for key in keys if key in shown]:
            parts.append(_details(_HEADINGS.get(section, section), _plots(lines, keys)))
    if left_out := [title for title, _ in every_key[plots.MAX_PLOTS :]]:
        parts.append(_element("p", f"Past the limit of {plots.MAX_PLOTS} plots: {', '.join(left_out)}."))
    return parts


def _settings_table(names: Sequence[_Markup], groups: Sequence[Group], settings: Sequence[str]) -> str:
    """A table of the groups and the settings, with whichever are more running downwards."""
    shared = [group.settings for group in groups]
    if len(groups) > len(settings):
        rows = [
            [name, *(each.get(setting, "–") for setting in settings)] for name, each in zip(names, shared, strict=True)
        ]
        return _table(["", *settings], rows)
    return _table(["", *names], [[setting, *(each.get(setting, "–") for each in shared)] for setting in settings])


def _runs_table(names: Sequence[_Markup], groups: Sequence[Group]) -> str:
    head = ["Setting", "Seed", "Status", "Return", "Steps", "Updates", "Seconds", "Steps/s", "Directory"]
    count_keys = ("actor_steps", "learner_steps", "train_seconds", "steps_per_second")
    rows = []
    for name, group in zip(names, groups, strict=True):
        for run in group.runs:
            score = _number(run.summary.get("eval_return"))
            if cut_off := run.summary.get("eval_episodes_cut_off"):
                score += f" ({cut_off} episodes cut off)"
            counts = [_number(run.summary.get(key), 0) for key in count_keys]
            directory = "/".join(run.path.parts[-2:])
            rows.append([name, run.seed, run.summary["status"], score, *counts, directory])
    return _table(head, rows)


def _section(environment: str, groups: Sequence[Group]) -> str:
    lines = plots.lines_of(groups)
    groups, names = [line.group for line in lines], [_name(line) for line in lines]
    parts = [_element("h2", environment)]
    if len(groups) > 1 and (agent := plots.shared_agent(groups)):
        parts.append(_element("p", f"Every run is of {agent}."))
    coloured = sum(not line.is_grey for line in lines)
    parts.append(_scores_table(names[:coloured], groups[:coloured]))
    if others := groups[coloured:]:
        title = f"The other {len(others)} groups, which scored less and are drawn in grey"
        parts.append(_details(title, _scores_table(names[coloured:], others), is_open=False))
    parts += _all_plots(lines, groups)
    if changed := differing([run.settings for group in groups for run in group.runs]):
        parts.append(_details("Settings that differ", _settings_table(names, groups, changed)))
    parts.append(_details("Runs", _runs_table(names, groups)))
    return "\n".join(parts)


def _as_html(sections: Mapping[str, Sequence[Group]]) -> str:
    """The page, with scores, plots and runs for each environment's groups."""
    body = "\n".join(_section(environment, groups) for environment, groups in sections.items())
    return f"{_HEAD}{body}\n</html>\n"


def _as_csv(sections: Mapping[str, Sequence[Group]]) -> str:
    """For each group, the points of its evaluation curve and then its latest score."""
    text = io.StringIO()
    writer = csv_writer(text, lineterminator="\n")
    writer.writerow(["environment", "setting", "seeds", "actor_steps", "iqm", "low", "high", "left_out"])
    for environment, groups in sections.items():
        for group in groups:
            scores = group.scores()
            left_out = group.left_out()
            first_cells = [as_text(environment), as_text(group.label), len(scores)]
            if band := group.band((EVALUATION, STEPS)):
                x, curve = band
                points = np.column_stack([x, curve.iqm, curve.low, curve.high])
                for steps, iqm, low, high in points.tolist():
                    writer.writerow([*first_cells, round(steps), iqm, low, high, left_out])
            if scores:
                iqm, low, high = estimate(scores)
                writer.writerow([*first_cells, "latest", float(iqm), float(low), float(high), left_out])
    return text.getvalue()
