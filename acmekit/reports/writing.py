"""`report`, which writes the page, the table and the plots."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from acmekit.errors import UsageError
from acmekit.reports.groups import Group, find_runs, group_runs
from acmekit.runs.directory import require_ending, write_output
from acmekit.settings import spelled

Place = str | os.PathLike[str]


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
    from acmekit.reports import page  # Here, as `acmekit status` has no use for matplotlib.

    require_ending(os.fspath(out), spelled("out"), ".html", ".htm")
    require_ending(os.fspath(csv or ".csv"), spelled("csv"), ".csv")
    if format not in ("png", "svg"):
        raise UsageError(f"format must be png or svg, but it is {format!r:.80}.")
    entries = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not entries:
        raise UsageError("there are no runs to report on.\nGive a run, or a folder of runs.")
    sections = group_runs(find_runs(entries), _names(group_by), _names(show))
    if csv:
        write_output(Path(csv), page.as_csv(sections).encode(errors="replace"))
    written = write_output(Path(out), page.as_html(sections).encode(errors="replace"))
    if plots:
        _write_plots(sections, Path(plots), format)
    return written


def _names(given: str | Sequence[str]) -> list[str]:
    return (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()


def _write_plots(sections: Mapping[str, Sequence[Group]], folder: Path, kind: str) -> None:
    from acmekit.reports import plots

    number = 0
    for environment, groups in sections.items():
        lines = plots.lines_of(groups)
        for key in plots.keys_of(groups)[: plots.MAX_PLOTS]:
            number += 1
            words = re.sub(r"\W+", "-", " ".join([environment[-40:], *key]).lower()).strip("-")[:100]
            write_output(folder / f"{number:02}-{words}.{kind}", plots.render(lines, key, kind, legend=True))
