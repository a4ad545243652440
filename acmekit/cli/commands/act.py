"""`acmekit act`."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence

from acmekit import settings, specs
from acmekit.builders.registry import config_fields
from acmekit.cli.layering import Request, apply_settings, environment_argument, make_parser, read_request
from acmekit.config.experiment import Experiment
from acmekit.envs import NamedEnvironment
from acmekit.launch import joining, manual, placement
from acmekit.launch.control.addresses import AddressResolver
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity, short_name
from acmekit.runs.options import CONNECT_SECONDS, RunOptions
from acmekit.system.output import native_output_to
from acmekit.system.stopping import Stop
from acmekit.training import recording, seeds
from acmekit.training.context import RunContext, num_envs_of
from acmekit.training.environments import Prebuilt


def main(arguments: Sequence[str]) -> int:
    """Runs one actor node, and returns the exit status."""
    placement.prepare_process("actor")
    actor = HandStartedActor(arguments)

    def work(stop: Stop) -> None:
        with native_output_to(actor.directory.log(f"actor_{actor.index}") if actor.sees_run() else os.devnull):
            resolver = AddressResolver.of(actor.options, actor.directory)
            manual.act(resolver, stop, actor.index, actor.join, actor.options.connect_seconds or CONNECT_SECONDS)

    return manual.run_in_terminal(work)


class HandStartedActor:
    """What a command line asks of an actor, which is complete only once the learner has said the rest."""

    def __init__(self, arguments: Sequence[str]) -> None:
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
        self._request: Request = read_request(parser, arguments)
        parsed = self._request.arguments
        self._request.options["launcher"] = "manual"
        self.options = RunOptions(**self._request.options)
        self.index: int = parsed.index
        self.directory = RunDirectory(parsed.run or ".")
        if bool(self.options.address) == bool(parsed.run):
            parser.error("give either --address HOST:PORT or --run DIR")
        if self.index < 0 or ("num_actors" in self._request.given and self.index >= self.options.num_actors):
            parser.error(f"--index must be from 0 to {self.options.num_actors - 1}, but it is {self.index}")
        self._own_arguments = dict(map(environment_argument, parsed.own_env_arg))
        self._environment = NamedEnvironment(parsed.environment)
        self._environment.user_factory()  # A wrong path is refused now, not after the wait for the learner.

    def sees_run(self) -> bool:
        """Whether it was given a directory, and a run has started there."""
        return bool(self._request.arguments.run) and self.directory.holds_run()

    def join(self, learner: Identity, start: int = 0) -> RunContext:
        """The context that the command asked for, with the learner's value for each setting that it did not give.

        It holds the actor's environments, built once, with the seeds of the run's step `start`.
        """
        request = self._request
        joining.require_same_environment(learner, short_name(self._environment.full_name()))
        config = RunConfig.read(self.directory) if self.sees_run() else None
        theirs = config.environment.arguments if config else None
        arguments = joining.environment_arguments(
            theirs or learner.environment_arguments, request.given_environment_arguments, self._own_arguments
        )
        environment = dataclasses.replace(self._environment, arguments=arguments)
        experiment = dataclasses.replace(request.experiment, environment_factory=environment)
        experiment, options = self._with_learners_settings(experiment, learner)
        if config:
            experiment = dataclasses.replace(
                experiment,
                wrappers=experiment.wrappers or recording.saved_wrappers(self.directory),
                network_factory=experiment.network_factory
                or recording.saved_network_factory(self.directory, type(experiment.builder)),
            )
            options = dataclasses.replace(options, log_info=options.log_info or config.options.log_info)
        saved = recording.spaces_of(config) if config else None
        own_seeds = seeds.derive(experiment.seed, self.index, num_envs_of(experiment, options), start)
        learner_has_masks = any(specs.UNMASKED in name for name in learner.specs)
        prebuilt = Prebuilt()
        with contextlib.ExitStack() as on_refusal:
            on_refusal.callback(prebuilt.close)
            batch = prebuilt.build("training", experiment, own_seeds, saved, seek_masks=learner_has_masks)
            joined = RunContext(experiment, options, batch.spaces, self.directory, prebuilt)
            joining.require_same_run(learner, Identity.of(recording.describe(joined)))
            on_refusal.pop_all()
        return joined

    def _with_learners_settings(self, experiment: Experiment, learner: Identity) -> tuple[Experiment, RunOptions]:
        if learner.agent != type(experiment.builder).__name__:  # It will be refused, and its settings mean nothing.
            return experiment, self.options
        values = settings.parse_all(learner.settings, config_fields(type(experiment.builder)), "the learner's settings")
        values |= {"seed": learner.seed, **{name: learner.launch[name] for name in ("num_actors", "num_envs")}}
        taken = {name: value for name, value in values.items() if name not in self._request.given}
        experiment, options = apply_settings(experiment, taken | {"lockstep": learner.launch["lockstep"]})
        return experiment, dataclasses.replace(self.options, **options)
