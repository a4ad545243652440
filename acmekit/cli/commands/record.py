"""`acmekit record`: writes episodes of a run's policy as a data set."""

import logging
from collections.abc import Sequence
from pathlib import Path

from acmekit import settings
from acmekit.cli.parser import Parser
from acmekit.inference.collecting import RecordOptions, record
from acmekit.system.devices import stay_off_the_gpu
from acmekit.system.logs import logging_to

_KINDS = {"policy": "the policy", "random": "random actions"}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("record")
    parser.add_argument("directory", metavar="RUN")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="The data set's new directory.")
    parser.add_settings("episodes", settings.describe(RecordOptions))
    parsed, given = parser.parse(arguments)
    stay_off_the_gpu()
    with logging_to(logging.StreamHandler()):
        figures = record(parsed.directory, parsed.out, **given)
    for kind, result in figures.items():
        returns = f"{result['return_mean']:,.2f} ± {result['return_std']:,.2f}"
        cut_off = f"; {result['episodes_cut_off']:,} cut off by --eval-max-steps" if result["episodes_cut_off"] else ""
        print(f"{result['episodes']:,} episodes of {_KINDS[kind]}: return {returns}{cut_off}")
    print(f"data set: {parsed.out.expanduser().resolve()}")
    return 0
