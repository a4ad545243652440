"""A trained policy, with no environment, learner or replay behind it."""

import os
from typing import Any

import dm_env
import jax
import numpy as np

from acmekit import specs
from acmekit.envs import Spaces
from acmekit.errors import RunError, UsageError
from acmekit.launch import record
from acmekit.launch.agent import Agent, HeldVariables
from acmekit.launch.experiment import Experiment
from acmekit.runs import RunDirectory
from acmekit.types import Counts


def load_policy(
    out: str | os.PathLike[str], experiment: Experiment | None = None, *, best: bool = False
) -> "LoadedPolicy":
    """The evaluation policy of a run's latest checkpoint or, with `best`, of its best evaluation.

    This imports the code that the run references, so load only runs that you trust. `experiment` supplies a
    builder or networks that cannot be imported.
    """
    directory = RunDirectory(out)
    spaces = record.spaces_of(directory.config())
    agent = Agent(experiment or record.rebuild(directory, needs_environment=False), spaces)
    return LoadedPolicy(agent, spaces, load_variables(directory, best))


def load_variables(directory: RunDirectory, best: bool) -> HeldVariables:
    checkpoint = directory.required_checkpoint(best)
    return HeldVariables(checkpoint.policy(), Counts(*(checkpoint.progress[name] for name in Counts._fields)))


class LoadedPolicy:
    """Maps an observation to an action, both in the environment's own spaces."""

    def __init__(self, agent: Agent, spaces: Spaces, variables: HeldVariables) -> None:
        policy = agent.builder.make_policy(agent.networks, agent.spec, evaluation=True)
        self._actor = agent.builder.make_actor(jax.random.PRNGKey(0), policy, agent.spec, variables, None)
        self._actor.update()
        self._spaces, self._spec = spaces, agent.spec
        self._action: Any = None
        self._unknown_reward = np.nan if getattr(policy, "imputes_reward", False) else 0.0

    def reset(self) -> None:
        """Starts an episode."""
        self._action = None

    def __call__(self, observation: Any, reward: float | None = None) -> Any:
        """`reward` is the one that came with the observation. Only recurrent R2D2 and IMPALA policies look at it.

        Without it they assume the median reward of their training, which is exact where rewards are constant.
        """
        try:
            seen = self._spaces.encode_observation(observation)
        except RunError as error:
            raise UsageError(str(error)) from None
        if self._action is None:
            self._actor.observe_first(dm_env.restart(seen))
        else:
            rewards = specs.zeros(self._spec.rewards) + np.float32(
                self._unknown_reward if reward is None or self._spaces.agents else reward
            )
            self._actor.observe(self._action, dm_env.transition(rewards, seen, np.ones_like(rewards)))
        self._action = self._actor.select_action(seen)
        return self._spaces.decode_action(self._action, observation)
