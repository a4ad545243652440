"""The launcher that acts, learns and holds replay in the calling process."""

import contextlib
import time
from collections.abc import Sequence

from acmekit import replay
from acmekit.distributed.replay_service import open_replay
from acmekit.replay.on_policy import FreshClient
from acmekit.replay.tables import table_module
from acmekit.system.stopping import Stop, Watchdog
from acmekit.training import loop
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.context import RunContext
from acmekit.training.hooks import BetweenEpisodes, Hook
from acmekit.training.local_experience import LocalExperience
from acmekit.training.offline import FixedExperience
from acmekit.training.on_policy import LocalRollouts, OnPolicyActor
from acmekit.training.rollout import RolloutWorker
from acmekit.training.trainer import Trainer

_LAST_ITEMS_SECONDS = 0.2


def launch(context: RunContext, stop: Stop) -> None:
    """Carries out the run."""
    with stop.protected():  # An exception in the middle of TensorFlow's import can abort the process.
        table_module()
    stop.check()
    started = time.monotonic()
    agent = BoundBuilder(context.experiment, context.spaces)
    tables = agent.make_tables()
    names = [table.name for table in tables]

    with open_replay(context, tables) as client, contextlib.ExitStack() as stack:
        client.blocking = False
        initial = client.tables()
        trainer = Trainer(context, agent, client, names, stop, started)

        def explain() -> str:
            return "; ".join([f"the process is {trainer.phases.phase}", *map(client.explain, names)])

        stack.callback(Watchdog(trainer.progress_token, explain, context.options.stall_seconds, stop).close)
        if context.experiment.is_offline:
            with trainer.running():
                loop.train(FixedExperience(trainer), trainer.learner, trainer.hooks(trainer.evaluate))
        elif trainer.fresh:
            _take_turns(context, agent, client, trainer, trainer.fresh, stack)
        else:
            _keep_the_ratio(context, agent, client, trainer, [initial[name] for name in names], stack)


def _keep_the_ratio(
    context: RunContext,
    agent: BoundBuilder,
    client: replay.ReplayClient,
    trainer: Trainer,
    initial: Sequence[replay.TableInfo],
    stack: contextlib.ExitStack,
) -> None:
    """Acts and learns at the pace of the experience table's limiter."""
    if context.options.overlap and not initial[0].is_queue:
        trainer.learner.overlap()
    with trainer.running():
        rollout = RolloutWorker(context, agent, client, trainer.learner, trainer.counters.normalisers())
        stack.callback(rollout.close)
        trainer.counters.normalisers = rollout.environments.normalisers.statistics
        experience = LocalExperience(trainer, rollout, client, initial)
        stack.callback(experience.close)
        try:
            loop.train(experience, trainer.learner, _hooks(context, trainer, rollout))
        finally:
            rollout.write_held()  # However the run ends, its snapshot of replay has every item.
        client.push(_LAST_ITEMS_SECONDS)


def _take_turns(
    context: RunContext,
    agent: BoundBuilder,
    client: replay.ReplayClient,
    trainer: Trainer,
    fresh: FreshClient,
    stack: contextlib.ExitStack,
) -> None:
    """Makes a rollout with the current weights, learns from it, and so on."""
    with trainer.running():
        actor = OnPolicyActor(context, agent, client, trainer.learner, trainer.counters.normalisers())
        stack.callback(actor.rollout.close)
        trainer.counters.normalisers = actor.rollout.environments.normalisers.statistics
        loop.train(LocalRollouts(trainer, fresh, actor), trainer.learner, _hooks(context, trainer, actor.rollout))


def _hooks(context: RunContext, trainer: Trainer, rollout: RolloutWorker) -> list[Hook]:
    if not context.options.share_environment:
        return trainer.hooks(trainer.evaluate)
    trainer.evaluate_in(rollout.environments)
    between_episodes = BetweenEpisodes(trainer.evaluate, rollout, trainer.counters, context.options)
    return [*trainer.hooks(between_episodes.request), between_episodes]
