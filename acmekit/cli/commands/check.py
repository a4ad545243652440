"""`acmekit check`."""

import logging
from collections.abc import Sequence

from acmekit.cli.request import make_parser, read_request
from acmekit.system.logs import logging_to
from acmekit.testing import check_builder


def main(arguments: Sequence[str]) -> int:
    """Checks a builder, and returns the exit status."""
    request = read_request(make_parser("check"), arguments)
    experiment, engine = request.experiment, request.options.get("replay")
    num_envs = request.options.get("num_envs") or (1 if request.options.get("share_environment") else 2)
    with logging_to(logging.StreamHandler()):
        check_builder(
            experiment.builder,
            experiment.environment_factory,
            experiment.network_factory,
            wrappers=experiment.wrappers,
            engine=engine,
            num_envs=num_envs,
            report=lambda line: print(f"ok  {line}"),
        )
    return 0
