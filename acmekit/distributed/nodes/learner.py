"""The learner node, which also keeps the run's counts, metrics and checkpoints."""

import contextlib
import functools
import logging
import time

from acmekit import replay
from acmekit.distributed import control, placement
from acmekit.distributed.actor_states import ActorStates
from acmekit.distributed.connection import Connection
from acmekit.distributed.exchange import Exchange
from acmekit.distributed.remote_rollouts import RemoteRollouts
from acmekit.distributed.replay_service import require_as_declared
from acmekit.distributed.variables import VariableServer
from acmekit.errors import UsageError
from acmekit.runs import status
from acmekit.runs.config import RunConfig
from acmekit.runs.identity import Identity
from acmekit.runs.options import CONNECT_SECONDS
from acmekit.system.logs import logging_to
from acmekit.system.stopping import Stop, Watchdog
from acmekit.training import loop, pacing, seeds
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.hooks import Hook
from acmekit.training.trainer import Trainer

_WAIT_SECONDS = 0.02
_LAST_DATA_SECONDS = 1.0


def learn(context: RunContext, connection: Connection, stop: Stop) -> None:
    """Learns from what the actors write, until they have taken all the run's steps."""
    started = time.monotonic()
    agent = BoundBuilder(context.experiment, context.spaces)
    with logging_to(logging.NullHandler()):  # The replay node has said what there is to say about these.
        tables = agent.make_tables()
    declared = [replay.describe(table) for table in tables]
    client, plane = connection.learner_client(tables), connection.control_plane()
    place = f"replay at {connection.address}"
    way_out = "Start `acmekit serve` again on this run's directory."
    if connection.engine != context.options.replay:
        raise UsageError(
            f"{place} has the {connection.engine} engine, but this run has {context.options.replay}.\n"
            "Give `acmekit serve` and `acmekit learn` the same --replay."
        )
    require_as_declared(client, declared, place, way_out)
    if not plane.traffic().keys() >= set(control.channel_names(context.options)):
        raise UsageError(f"{place} was started for another run, or another --lockstep.\n{way_out}")

    names = [table.name for table in declared]
    actors = ActorStates(context.options.num_actors)
    trainer = Trainer(context, agent, client, names, stop, started, actors.statuses)
    patience = context.options.connect_seconds or CONNECT_SECONDS
    limited = functools.partial(connection.limited, patience)
    variables = VariableServer(plane, trainer, context.options, agent.variable_update_period, limited)
    identity = Identity.of(RunConfig.read(context.directory))
    exchange = Exchange(plane, trainer, client, identity, actors, variables, patience)
    evaluate = variables.request_evaluation if placement.has_evaluator(context) else trainer.evaluate
    hooks: list[Hook] = [connection.check, *trainer.hooks(evaluate)]
    experience: loop.Experience
    if trainer.fresh:
        experience = RemoteRollouts(trainer, trainer.fresh, variables, actors)
    else:
        experience = RemoteExperience(trainer, client, names[0])
        hooks.append(variables.publish_if_due)
    hooks.append(exchange)

    def explain() -> str:
        return "; ".join([f"the learner is {trainer.phases.phase}", *actors.describe(), *map(client.explain, names)])

    watchdog = Watchdog(trainer.progress_token, explain, context.options.stall_seconds, stop)
    with contextlib.closing(watchdog), trainer.running(seeds.FINAL_EVALUATOR, connection.is_connected):
        exchange.send_status()
        variables.publish()
        for hook in hooks:  # The first update may take long to compile, and actors that outlived a learner are waiting.
            hook()
        loop.train(experience, trainer.learner, hooks)


class RemoteExperience:
    """Experience from actors in other processes. The server's limiter sets the pace, by blocking either side."""

    def __init__(self, trainer: Trainer, client: replay.ReplayClient, experience_table: str) -> None:
        self._trainer = trainer
        self._client = client
        self._experience_table = experience_table

    def state(self) -> pacing.State:
        """An update is always due while the actors step, so the decision is never to act or to discard."""
        counters, learner = self._trainer.counters, self._trainer.learner
        if not counters.has_all_steps:
            return pacing.State(is_update_due=True, has_data=learner.has_data())
        if counters.stopped_early:
            return pacing.State(stopped_early=True)
        # The actors may be a whole error buffer ahead when they stop.
        table = self._client.tables()[self._experience_table]
        can_catch_up = table.rate_limiter.is_behind(table.inserts, table.samples) and learner.has_data(
            _LAST_DATA_SECONDS
        )
        return pacing.State(has_all_steps=True, is_update_due=can_catch_up, has_data=can_catch_up)

    def wait(self, state: pacing.State) -> None:
        """Waits a moment for the learner's data."""
        self._trainer.phases.enter(status.WAITING)
        self._trainer.learner.has_data(_WAIT_SECONDS)

    def act(self) -> None:
        """Nothing: the actors step of their own accord."""

    def note_update(self) -> None:
        """Nothing: the server counts the samples."""

    def discard(self, state: pacing.State) -> None:
        """Nothing: no insert waits in this process."""
