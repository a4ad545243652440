"""`acmekit report`: writes the report of some runs."""

import logging
from collections.abc import Sequence
from pathlib import Path

from acmekit.cli.parser import Parser
from acmekit.reports import report
from acmekit.system.logs import logging_to


def main(arguments: Sequence[str]) -> int:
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
    parser.add_argument(
        "--show",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Show the text of these arguments of environments, wrappers or networks. Other text could be a secret.",
    )
    parsed, _ = parser.parse(arguments)
    with logging_to(logging.StreamHandler()):
        page = report(
            parsed.directories,
            parsed.out,
            group_by=parsed.group_by,
            show=parsed.show,
            csv=parsed.csv,
            plots=parsed.plots,
            format=parsed.format,
        )
    if parsed.csv:
        print(f"table: {Path(parsed.csv).expanduser().absolute()}")
    print(f"report: {page}")
    if parsed.plots:
        print(f"plots: {Path(parsed.plots).expanduser().absolute()}")
    return 0
