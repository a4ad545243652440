"""A batch of one environment that keeps the episodes which are played in it."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from acmekit import specs
from acmekit.data import Episode
from acmekit.envs import EnvironmentBatch
from acmekit.envs.task_values import TaskValues
from acmekit.types import BatchStep, Nest, row, stack


class RecordingBatch(EnvironmentBatch):
    """Passes everything on to a batch, and hands over each episode that its first environment plays after a `reset`.

    Args:
        batch: The environments.
        task_values: Their observations and rewards before any wrapper normalised them, which are what is kept.
        on_episode: Given each episode when it ends, or when a `reset` or `finish` cuts it off.
        seed: Seeds the random actions.

    Attributes:
        acts_at_random: Whether uniformly random, legal actions are taken in place of those that it is given.
    """

    def __init__(
        self, batch: EnvironmentBatch, task_values: TaskValues, on_episode: Callable[[Episode], None], seed: int
    ) -> None:
        self.spaces, self.size, self.originals, self.seeds = batch.spaces, batch.size, batch.originals, batch.seeds
        self.acts_at_random = False
        self._batch = batch
        self._task_values = task_values
        self._on_episode = on_episode
        self._action_spec = batch.spaces.environment_spec().actions
        self._random = np.random.default_rng(seed)
        self._latest: Nest = None
        self._observations: list[Nest] = []
        self._steps: list[Nest] = []

    def reset(self) -> Nest:
        """Starts an episode in every environment, and returns the observations."""
        self.finish()
        self._latest = self._batch.reset()
        self._observations = [self._task_values.first(row(self._latest, 0))]
        return self._latest

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Takes one action in each environment."""
        if self.acts_at_random:
            legal = self._latest.get(specs.MASK) if isinstance(self._latest, Mapping) else None
            actions = jax.tree.map(lambda spec: self._random_actions(spec, legal), self._action_spec)
        step, self._latest, first = self._batch.step(actions)
        observation, reward = self._task_values.step(row(step.observation, 0), step.reward[0])
        if self._observations:
            self._observations.append(observation)
            self._steps.append((row(actions, 0), np.float32(reward), step.discount[0]))
            if step.last[0]:
                self.finish()
        return step, self._latest, first

    def _random_actions(self, spec: specs.Array, legal: np.ndarray | None) -> np.ndarray:
        if not hasattr(spec, "num_values"):
            specs.require_finite_bounds(spec)
            return self._random.uniform(*specs.bounds(spec), (self.size, *spec.shape)).astype(spec.dtype)
        scores = self._random.random((self.size, np.sum(spec.num_values)))
        if legal is not None:
            scores = np.where(legal, scores, -1)
        choices = [each.argmax(-1) for each in np.split(scores, np.cumsum(spec.num_values)[:-1], axis=-1)]
        return np.stack(choices, axis=-1).reshape(self.size, *spec.shape).astype(spec.dtype)

    def finish(self) -> None:
        """Hands over the episode under way, if it has any steps."""
        if self._steps:
            self._on_episode(Episode(stack(self._observations), *stack(self._steps)))
        self._observations, self._steps = [], []

    def final_info(self, index: int) -> Mapping[str, object]:
        """The batch's own."""
        return self._batch.final_info(index)

    def running_info(self, index: int) -> Mapping[str, object]:
        """The batch's own."""
        return self._batch.running_info(index)

    def render(self) -> np.ndarray | None:
        """The batch's own."""
        return self._batch.render()

    def close(self) -> None:
        """Closes the batch."""
        self._batch.close()
