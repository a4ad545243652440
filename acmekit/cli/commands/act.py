"""`acmekit act`."""

import dataclasses
import functools
import os
from collections.abc import Sequence

from acmekit import settings
from acmekit.builders.registry import config_fields
from acmekit.cli.layering import Request, apply_settings, make_parser, read_request
from acmekit.cli.nodes import prepare_process, run_in_terminal
from acmekit.distributed.addresses import AddressResolver
from acmekit.errors import UsageError
from acmekit.launch import manual
from acmekit.runs import RunDirectory
from acmekit.runs.identity import Aspect, Identity
from acmekit.runs.options import RunOptions
from acmekit.system.output import native_output_to
from acmekit.system.stopping import Stop
from acmekit.training import recording
from acmekit.training.context import RunContext
from acmekit.training.experiment import probe_spaces


def main(arguments: Sequence[str]) -> int:
    """Runs one actor node, and returns the exit status."""
    prepare_process("actor")
    parser = make_parser("act")
    parser.epilog = "Settings that are not given are taken from the learner."
    parser.add_argument("--run", metavar="DIR", help="The run directory, where replay writes its address.")
    parser.add_argument("--index", type=int, default=0, metavar="I", help="This actor's number, from 0. [0]")
    request = read_request(parser, arguments)
    request.options["launcher"] = "manual"
    options = RunOptions(**request.options)
    index = request.arguments.index
    if bool(options.address) == bool(request.arguments.run):
        parser.error("give either --address HOST:PORT or --run DIR")
    if index < 0 or ("num_actors" in request.given and index >= options.num_actors):
        parser.error(f"--index must be from 0 to {options.num_actors - 1}, but it is {index}")
    directory = RunDirectory(request.arguments.run or ".")
    asked = RunContext(request.experiment, options, probe_spaces(request.experiment), directory)

    def work(stop: Stop) -> None:
        has_directory = request.arguments.run and directory.holds_run()
        with native_output_to(directory.log(f"actor_{index}") if has_directory else os.devnull):
            manual.act(AddressResolver.of(options, directory), stop, index, functools.partial(_joined, request, asked))

    return run_in_terminal(work)


def _joined(request: Request, asked: RunContext, learner: Identity) -> RunContext:
    """The context that the command asked for, with the learner's value for each setting that it did not give."""
    if learner.differences(Identity.of(recording.describe(asked)), Aspect.AGENT, Aspect.SPECS):
        raise UsageError(
            f"the learner trains {learner.agent} on the specs {learner.specs}, which this actor does not.\n"
            "Give `act` the AGENT and ENV that `learn` was given."
        )
    fields = config_fields(type(asked.experiment.builder))
    theirs = settings.parse_all(learner.settings, fields, "the learner's settings")
    theirs |= {"seed": learner.seed, "num_actors": learner.launch["num_actors"], "num_envs": learner.launch["num_envs"]}
    taken = {name: value for name, value in theirs.items() if name not in request.given}
    taken["lockstep"] = learner.launch["lockstep"]
    experiment, options = apply_settings(asked.experiment, taken)
    return dataclasses.replace(asked, experiment=experiment, options=dataclasses.replace(asked.options, **options))
