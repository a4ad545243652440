"""Loads a run's policy as a Python object."""

import os
from typing import NamedTuple

import dm_env
import numpy as np

from acmekit import acme_compat, specs
from acmekit.envs import Spaces
from acmekit.errors import RunError, UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.config import RunConfig
from acmekit.system.devices import share_the_gpu
from acmekit.system.dispatch import dispatch_synchronously
from acmekit.training import recording
from acmekit.training.bound_builder import BoundBuilder
from acmekit.training.checkpointer import progress_of
from acmekit.training.experiment import Experiment
from acmekit.training.weights import HeldVariables
from acmekit.types import Nest


class Trained(NamedTuple):
    """All that acting needs of a run."""

    agent: BoundBuilder
    spaces: Spaces
    variables: HeldVariables


def load_trained(directory: RunDirectory, experiment: Experiment | None, best: bool) -> Trained:
    """Reads a run. The arguments are those of `load_policy`."""
    share_the_gpu()
    dispatch_synchronously()
    spaces = recording.spaces_of(RunConfig.read(directory))
    variables = load_variables(directory, best)
    experiment = experiment or recording.rebuild(directory, needs_environment=False)
    return Trained(BoundBuilder(experiment, spaces), spaces, variables)


def load_variables(directory: RunDirectory, best: bool) -> HeldVariables:
    """The policy's weights in a run's latest checkpoint or, with `best`, at its best evaluation."""
    checkpoint = directory.required_checkpoint(best)
    return HeldVariables(checkpoint.policy(), progress_of(checkpoint).counts())


def load_policy(
    out: str | os.PathLike[str], experiment: Experiment | None = None, *, best: bool = False
) -> "LoadedPolicy":
    """The evaluation policy of a run's latest checkpoint or, with `best`, of its best evaluation.

    This imports the code that the run references, so load only runs that you trust. `experiment` supplies a
    builder or networks that cannot be imported.
    """
    return LoadedPolicy(*load_trained(RunDirectory(out), experiment, best))


class LoadedPolicy:
    """Maps an observation to an action, both in the environment's own spaces."""

    def __init__(self, agent: BoundBuilder, spaces: Spaces, variables: HeldVariables) -> None:
        policy = agent.make_evaluation_policy()
        self._actor = agent.make_plain_actor(policy, variables)
        self._actor.update()
        self._spaces = spaces
        self._spec = agent.spec
        self._action: Nest = None
        self._unknown_reward = np.nan if acme_compat.imputes_reward(policy) else 0.0

    def reset(self) -> None:
        """Starts an episode."""
        self._action = None

    def __call__(self, observation: Nest, reward: float | None = None) -> Nest:
        """The action for an observation.

        Args:
            observation: As the environment gave it.
            reward: The one that came with the observation. Only recurrent policies look at it. Without it they
                assume the median reward of their training, which is exact where rewards are constant.
        """
        try:
            seen = self._spaces.encode_observation(observation)
        except RunError as error:
            raise UsageError(str(error)) from None
        if self._action is None:
            self._actor.observe_first(dm_env.restart(seen))
        else:
            if reward is None or self._spaces.agents:
                reward = self._unknown_reward
            rewards = specs.zeros(self._spec.rewards) + np.float32(reward)
            self._actor.observe(self._action, dm_env.transition(rewards, seen, np.ones_like(rewards)))
        self._action = self._actor.select_action(seen)
        return self._spaces.decode_action(self._action, observation)
