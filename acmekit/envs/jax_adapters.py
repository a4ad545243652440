"""A `JaxEnvironment` on the host, for the code that steps environments from Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from acmekit.compiling import options_for_gpu
from acmekit.envs.adapters import Environment
from acmekit.envs.batch import EnvironmentBatch
from acmekit.envs.pure import EpisodeState, JaxEnvironment, PureBatch
from acmekit.envs.spaces import Spaces
from acmekit.errors import RunError
from acmekit.trees import named_leaves
from acmekit.types import BatchStep, Nest, batch_of_one, row


class JaxBatch(EnvironmentBatch):
    """Holds the state of a `PureBatch`, and steps all of its copies in one compiled call."""

    _state: EpisodeState

    def __init__(self, environment: JaxEnvironment, seeds: Sequence[int], with_state: bool = False) -> None:
        self.pure = pure = PureBatch(environment, with_state)
        self.spaces = pure.spaces
        self.size = len(seeds)
        self.originals = [environment]
        self._specs = named_leaves({"observation": self.spaces.environment_spec().observations})
        self._reset = jax.jit(pure.reset, **options_for_gpu())
        self._step = jax.jit(pure.step, **options_for_gpu())
        self.seed(seeds)

    def seed(self, seeds: Sequence[int]) -> None:
        """Seeds the next reset."""
        super().seed(seeds)
        self._is_seeded_anew = True

    def reset(self) -> Nest:
        """Starts an episode in every copy. Unless it has been seeded anew, each carries its random state on."""
        if self._is_seeded_anew:
            keys = np.array([jax.random.PRNGKey(seed) for seed in self.seeds])
        else:
            keys = np.asarray(self._state.next_key)
        self._is_seeded_anew = False
        self._state, observations = self._reset(keys)
        return self._checked(jax.device_get(observations))

    def step(self, actions: Nest) -> tuple[BatchStep, Nest, np.ndarray]:
        """Steps every copy, and at once restarts those whose episode ends."""
        self._state, *outputs = self._step(self._state, actions)
        step, next_observations = jax.device_get(outputs)
        self._checked(step.observation)
        return step, self._checked(next_observations), step.last

    def _checked(self, observations: Nest) -> Nest:
        """Refuses a category that its space lacks, which a network would see as no category at all."""
        for (name, spec), values in zip(self._specs.items(), jax.tree.leaves(observations), strict=True):
            if hasattr(spec, "num_values") and ((values < 0) | (values >= spec.num_values)).any():
                raise RunError(
                    f"the environment's {name} is outside its space.\nWiden the space, or keep the value inside it."
                )
        return observations

    def final_info(self, index: int) -> Mapping[str, object]:
        """The environment's `info` of the state that this copy's latest step led to."""
        return {name: np.asarray(values)[index] for name, values in self._state.info.items()}

    def running_info(self, index: int) -> Mapping[str, object]:
        return self.final_info(index)

    def use_spaces(self, spaces: Spaces) -> None:
        """Keeps its own, as it has no masks apart from its observations."""

    def render(self) -> np.ndarray | None:
        """An RGB frame of the first copy, or None when the environment offers none."""
        frame = self.pure.environment.render(row(self._state.environment, 0))
        return None if frame is None else np.asarray(frame)

    def close(self) -> None:
        """There is nothing to release."""
        self.is_closed = True


class JaxAdapter(Environment):
    """One `JaxEnvironment` as a dm_env environment."""

    def __init__(self, original: JaxEnvironment, seed: int | None) -> None:
        self._batch = JaxBatch(original, [int(np.random.default_rng().integers(2**31))], with_state=True)
        super().__init__(original, self._batch.spaces, seed)

    def without_state(self) -> Environment:
        """Stops observing a team's global state, which saves computing it. Returns `self`."""
        self._batch = JaxBatch(self._batch.pure.environment, self._batch.seeds)
        self.use_spaces(self._batch.spaces)
        return self

    def render(self) -> np.ndarray | None:
        """An RGB frame, or None when the environment offers none."""
        return self._batch.render()

    def _reset_original(self, seed: int | None) -> Sequence[Any]:
        if seed is not None:
            self._batch.seed([seed])
        return row(self._batch.reset(), 0), {}

    def _begin(self, observation: Nest, info: Mapping[Any, Any]) -> Nest:
        return observation

    def _step(self, action: Nest) -> tuple[Nest, np.float32, np.float32, bool]:
        step = row(self._batch.step(batch_of_one(action))[0], 0)
        self.info = dict(self._batch.final_info(0))
        return step.observation, step.reward, step.discount, bool(step.last)
