"""`acmekit act`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from acmekit import settings, specs
from acmekit.builders.registry import config_fields
from acmekit.cli.request import make_parser, read_request, with_settings
from acmekit.cli.serve import run_node
from acmekit.errors import UsageError
from acmekit.launch import RunOptions, manual
from acmekit.launch.experiment import Job
from acmekit.launch.nodes.host import confine
from acmekit.launch.nodes.link import Finder
from acmekit.launch.runner import probe_spaces
from acmekit.launch.stopping import Stop
from acmekit.replay.backend import native_output_to
from acmekit.runs import RunDirectory


def main(arguments: Sequence[str]) -> int:
    confine("actor")
    parser = make_parser("act")
    parser.epilog = "Settings that are not given are taken from the learner."
    parser.add_argument("--run", metavar="DIR", help="The run directory, where replay writes its address.")
    parser.add_argument("--index", type=int, default=0, metavar="I", help="This actor's number, from 0. [0]")
    request = read_request(parser, arguments)
    request.options["launcher"] = "manual"
    options, index = RunOptions(**request.options), request.arguments.index
    if bool(options.address) == bool(request.arguments.run):
        parser.error("give either --address HOST:PORT or --run DIR")
    if index < 0 or ("num_actors" in request.given and index >= options.num_actors):
        parser.error(f"--index must be from 0 to {options.num_actors - 1}, but it is {index}")
    directory = RunDirectory(request.arguments.run or ".")
    spaces = probe_spaces(request.experiment)

    def make_job(shared: dict[str, Any]) -> Job:
        builder = request.experiment.builder
        if (shared["builder"], shared["specs"]) != (type(builder).__name__, specs.in_words(spaces.environment_spec())):
            raise UsageError(
                f"the learner trains {shared['builder']} on the specs {shared['specs']}, which this actor does not."
                "\nGive `act` the AGENT and ENV that `learn` was given."
            )
        theirs = settings.parse_all(shared["config"], config_fields(type(builder)), "the learner's settings")
        theirs |= {"seed": shared["seed"], **shared["options"]}
        taken = {name: value for name, value in theirs.items() if name not in request.given or name == "lockstep"}
        experiment = with_settings(request.experiment, taken)
        return Job(experiment, dataclasses.replace(options, **taken), spaces, directory)

    def work(stop: Stop) -> None:
        with native_output_to(
            directory.log(f"actor_{index}") if directory.holds_run() and request.arguments.run else os.devnull
        ):
            manual.act(Finder.of(options, directory), stop, index, make_job)

    return run_node("actor", work)
