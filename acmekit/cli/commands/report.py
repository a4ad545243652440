"""`acmekit report`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from acmekit.cli.outputs import require_ending, write_output
from acmekit.cli.parser import Parser
from acmekit.reports import find_runs, group_runs, page, plots
from acmekit.runs.logs import logging_to


def main(arguments: Sequence[str]) -> int:
    """Writes the report of some runs, and returns the exit status."""
    parser = Parser("report")
    parser.add_argument("directories", nargs="+", metavar="DIR", help="Runs, or folders that hold runs.")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="The page. [report.html]")
    parser.add_argument("--csv", metavar="FILE", help="Also write each group's returns, with their intervals.")
    parser.add_argument("--plots", metavar="DIR", help="Also write each plot as a file in this folder.")
    parser.add_argument("--format", type=str.lower, choices=["png", "svg"], default="png", help="Of those. [png]")
    parser.add_argument(
        "--group-by",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Pool the runs that agree in these settings, such as agent or learning_rate, whatever else differs.",
    )
    parsed, _ = parser.parse(arguments)
    require_ending(parsed.out, "--out", ".html", ".htm")
    require_ending(parsed.csv or ".csv", "--csv", ".csv")
    with logging_to(logging.StreamHandler()):
        sections = group_runs(find_runs(parsed.directories), " ".join(parsed.group_by).replace(",", " ").split())
    if parsed.csv:
        print(f"table: {write_output(parsed.csv, page.as_csv(sections).encode(errors='replace'))}")
    print(f"report: {write_output(parsed.out, page.as_html(sections).encode(errors='replace'))}")
    if parsed.plots:
        wanted = [(name, groups, key) for name, groups in sections.items() for key in plots.keys_of(groups)]
        for number, (name, groups, key) in enumerate(wanted, 1):
            words = re.sub(r"\W+", "-", " ".join([name[-40:], *key]).lower()).strip("-")[:100]
            content = plots.render(groups, key, parsed.format, legend=True)
            write_output(Path(parsed.plots, f"{number:02}-{words}.{parsed.format}"), content)
        print(f"plots: {len(wanted)} in {parsed.plots}")
    return 0
