"""`acmekit act`."""

import functools
from collections.abc import Sequence

from acmekit.cli.request import make_parser, read_request
from acmekit.config.files import environment_argument
from acmekit.envs import NamedEnvironment
from acmekit.launch import manual, placement
from acmekit.launch.joining import ActorRequest
from acmekit.runs import RunDirectory
from acmekit.runs.options import RunOptions


def main(arguments: Sequence[str]) -> int:
    placement.prepare_process("actor")
    return manual.run_in_terminal(functools.partial(manual.act, read_actor_request(arguments)))


def read_actor_request(arguments: Sequence[str]) -> ActorRequest:
    """Reads the command line, and refuses what is wrong whatever the learner turns out to be."""
    parser = make_parser("act")
    parser.epilog = "Settings and environment arguments that are not given are taken from the learner."
    parser.add_argument("--run", metavar="DIR", help="The run directory, where replay writes its address.")
    parser.add_argument("--index", type=int, default=0, metavar="I", help="This actor's number, from 0. [0]")
    parser.add_argument(
        "--own-env-arg",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="Passed to this actor's environment, whatever the learner's has. For a port or a path.",
    )
    request = read_request(parser, arguments)
    parsed = request.arguments
    options = RunOptions(**{**request.options, "launcher": "manual"})
    options.check()
    if bool(options.address) == bool(parsed.run):
        parser.error("give either --address HOST:PORT or --run DIR")
    if parsed.index < 0 or ("num_actors" in request.given and parsed.index >= options.num_actors):
        parser.error(f"--index must be from 0 to {options.num_actors - 1}, but it is {parsed.index}")
    environment = NamedEnvironment(parsed.environment, dict(request.given_environment_arguments))
    environment.user_factory()  # A wrong path is refused now, not after the wait for the learner.
    return ActorRequest(
        index=parsed.index,
        experiment=request.experiment,
        options=options,
        given=request.given,
        environment=environment,
        own_arguments=dict(map(environment_argument, parsed.own_env_arg)),
        run=RunDirectory(parsed.run) if parsed.run else None,
    )
