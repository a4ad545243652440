"""Builds a run's first environments, before anything is written, and keeps those that its own process will use."""

import contextlib
import dataclasses
import logging

from acmekit import acme_compat
from acmekit.builders import LearnerConfig
from acmekit.envs import Spaces
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.options import RunOptions
from acmekit.settings import spelled
from acmekit.system.logs import logging_to
from acmekit.system.stopping import Stop, Watchdog
from acmekit.training import environments, seeds
from acmekit.training.context import RunContext, num_envs_of
from acmekit.training.environments import Prebuilt
from acmekit.training.experiment import Experiment


def probe(experiment: Experiment, options: RunOptions, directory: RunDirectory, saved: Spaces | None) -> RunContext:
    """The context of a run. `saved` are the spaces of the run that it continues. The caller closes its `prebuilt`."""
    if options.share_environment and experiment.eval_environment_factory:
        raise UsageError(
            "share_environment evaluates on the training environment, but there is an eval_environment_factory.\n"
            "Leave one of them out."
        )
    with logging_to(logging.StreamHandler()):  # Its thread keeps this destination: the run's log does not exist yet.
        doing = "the environment is being built or reset"
        watchdog = Watchdog(lambda: None, lambda: doing, options.stall_seconds, Stop())
    prebuilt = Prebuilt()
    with contextlib.closing(watchdog), contextlib.ExitStack() as on_refusal:
        on_refusal.callback(prebuilt.close)
        start = directory.checkpoints.newest_step() if saved else 0
        spaces = _build(experiment, options, saved, start, prebuilt)
        if prebuilt.vector_size and acme_compat.is_on_policy(experiment.builder):  # Its rollouts' size follows this.
            options = dataclasses.replace(options, num_envs=prebuilt.vector_size)
        if not start:
            _require_an_update(experiment, options)
        on_refusal.pop_all()
    return RunContext(experiment, options, spaces, directory, prebuilt)


def _require_an_update(experiment: Experiment, options: RunOptions) -> None:
    """Refuses an on-policy run that would end within its first rollout, as its steps could never be used."""
    config = acme_compat.config_of(experiment.builder)
    if not (acme_compat.is_on_policy(experiment.builder) and isinstance(config, LearnerConfig)):
        return
    needed = config.steps_before_learning(num_envs_of(experiment, options) * options.num_actors)
    if experiment.budget < needed:
        raise UsageError(
            f"this run would make no update, as a rollout has {needed:,} steps and the run has {experiment.budget:,}.\n"
            f"Raise {spelled('max_num_actor_steps')}, or lower {spelled('num_envs')} or {spelled('unroll_length')}."
        )


def _build(experiment: Experiment, options: RunOptions, saved: Spaces | None, start: int, prebuilt: Prebuilt) -> Spaces:
    size = num_envs_of(experiment, options)
    evaluation_seeds = seeds.derive(experiment.seed, seeds.EVALUATOR, min(size, options.eval_episodes), start)
    if options.launcher == "single" and not experiment.is_offline:
        own_seeds = seeds.derive(experiment.seed, 0, size, start)
        spaces = prebuilt.build("training", experiment, own_seeds, saved).spaces
        if evaluation_seeds and not options.share_environment:
            prebuilt.keep("evaluation", environments.beside_training(experiment, evaluation_seeds, spaces))
        return spaces
    if options.launcher in ("single", "manual") and evaluation_seeds and not experiment.eval_environment_factory:
        batch = prebuilt.build("evaluation", experiment, evaluation_seeds, saved)
        batch.seed(evaluation_seeds)  # A reset made by now would lack the normalisers' statistics of training.
        return batch.spaces
    return environments.probe_spaces(experiment, saved, prebuilt)
