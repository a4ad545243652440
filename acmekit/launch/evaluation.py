"""Plays whole episodes with the evaluation policy."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from acmekit.actors import EnvironmentLoop
from acmekit.launch.agent import Agent, HeldVariables, seeds
from acmekit.launch.experiment import Experiment, Job, make_environments
from acmekit.specs import require_same
from acmekit.types import ActorContext, Counts, Nest

_log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, experiment: Experiment, agent: Agent, streams: list[int], max_steps: int) -> None:
        self.environments = make_environments(experiment, streams, evaluation=True)
        require_same(self.environments.spaces.environment_spec(), agent.spec, "the evaluation environment")
        self._agent, self._seed, self._max_steps = agent, streams[0], max_steps
        self._variables = HeldVariables()
        self._loop: EnvironmentLoop | None = None
        self._has_cut = False
        self.steps = 0

    @classmethod
    def of(cls, job: Job, agent: Agent, stream: int, start: int) -> "Evaluator":
        streams = seeds(job.experiment.seed, stream, min(job.num_envs, job.options.eval_episodes), start)
        return cls(job.experiment, agent, streams, job.options.eval_max_steps)

    def evaluate(self, policy: Nest, counts: Counts, episodes: int, on_step: Callable[[], None]) -> dict[str, Any]:
        """The mean of each episode metric. `on_step` may raise to give up."""
        self._variables.policy, self._variables.taken_at = policy, counts
        if self._loop is None:
            actor = self._agent.make_actor(self._seed, ActorContext(0, 1, self.environments.size), self._variables)
            self._loop = EnvironmentLoop(self.environments, actor, self._where)
        played: list[dict[str, float]] = []
        while len(played) < episodes:
            played += self._round(self._loop, min(self.environments.size, episodes - len(played)), on_step)
        returns = [episode.pop("episode_return") for episode in played]
        names = dict.fromkeys(name for episode in played for name in episode)
        means = {name: float(np.mean([episode[name] for episode in played if name in episode])) for name in names}
        return means | {
            "episodes": episodes,
            "return_mean": float(np.mean(returns)),
            "return_std": float(np.std(returns)),
        }

    def _where(self) -> str:
        return f"in the evaluation at step {self._variables.taken_at.actor_steps:,}"

    def _round(self, loop: EnvironmentLoop, count: int, on_step: Callable[[], None]) -> list[dict[str, float]]:
        """One episode from each environment. Taking the first to end, from any, would favour short ones."""
        loop.restart()
        played: dict[int, dict[str, float]] = {}
        for _ in range(self._max_steps):
            played = {index: episode for index, episode in loop.step()[1].items() if index < count} | played
            self.steps += 1
            if len(played) == count:
                return list(played.values())
            on_step()
        if not self._has_cut:
            self._has_cut = True
            _log.warning(f"an evaluation episode was cut off after {self._max_steps:,} steps (--eval-max-steps)")
        return [played.get(index) or loop.episode(index) for index in range(count)]

    def close(self) -> None:
        self.environments.close()
