"""Environments written in JAX, and a batch of them as two pure functions that can be jitted, scanned and vmapped."""

import abc
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from acmekit import specs
from acmekit.envs.jax_values import AgentValues, TeamValues
from acmekit.envs.spaces import AgentId
from acmekit.envs.time_limits import check_time_limit
from acmekit.errors import UsageError, user_place
from acmekit.types import BatchStep, Nest, where_rows


class JaxEnvironment(abc.ABC):
    """One environment as pure JAX functions over an explicit state, which may be any pytree of arrays.

    A subclass describes only the task. Batching, the time limit and restarting an episode are done for it.

    Attributes:
        observation_space: A Gymnasium space. An action mask is the entry `action_mask` of a `Dict`.
        action_space: A Gymnasium space.
        max_episode_steps: A time limit, from which agents bootstrap. None for no limit.
    """

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Nest, Nest]:
        """Starts an episode, and returns its state and its first observation."""

    @abc.abstractmethod
    def step(self, state: Nest, action: Nest, key: jax.Array) -> tuple[Nest, Nest, jax.Array, jax.Array]:
        """Takes an action, and returns the next state, its observation, the reward and whether it is terminal."""

    def info(self, state: Nest) -> Mapping[str, jax.typing.ArrayLike]:
        """Numbers by name, such as whether the goal is reached. Those of an episode's last state are logged."""
        return {}

    def render(self, state: Nest) -> np.ndarray | None:
        """An RGB frame of shape `[height, width, 3]` for a video, or None. It is not compiled."""
        return None


class JaxTeamEnvironment(JaxEnvironment):
    """A `JaxEnvironment` in which several agents act at the same time.

    Observations, actions, rewards and `terminated` are dictionaries with an entry for every agent. An agent that has
    terminated stays absent until the episode ends, which is when all have, or at the time limit.

    Attributes:
        agents: The agents' names. Those that differ only in a final number and have the same spaces form a group.
        observation_space: A `Dict` with the space of each agent.
        action_space: A `Dict` with the space of each agent.
        state_space: The space of `global_state`, or None if there is none.
    """

    agents: Sequence[AgentId]
    state_space: gymnasium.Space | None = None

    def global_state(self, state: Nest) -> Nest:
        """What a centralised critic sees beside the agents' observations, as a value of `state_space`."""
        raise UsageError(f"{type(self).__name__} has a state_space.\nDefine global_state(state), which gives a value.")


class EpisodeState(NamedTuple):
    """The episode that a copy is in. In the state of a batch, every leaf has one row for each copy."""

    environment: Nest
    steps: jax.Array
    has_terminated: jax.Array | np.ndarray | None
    """For each agent of a team."""
    step_key: jax.Array
    """It is folded with `steps`, so that an environment whose steps draw nothing pays for no key."""
    next_key: jax.Array
    """The key of the copy's next episode."""
    info: dict[str, jax.Array]
    """That of the state which the latest step led to, even if the copy has restarted since."""


class PureBatch:
    """Copies of a `JaxEnvironment` that step together. Each restarts in the step that ends its episode.

    Observations and actions are in the agents' form, as `spaces.environment_spec()` describes it. Their
    shapes are checked when they are traced. Checking their values is left to the caller.

    Args:
        environment: The environment.
        with_state: Whether a team's observations include its global state.
    """

    def __init__(self, environment: JaxEnvironment, with_state: bool = False) -> None:
        for name in ("observation_space", "action_space"):
            if not hasattr(environment, name):
                raise UsageError(f"{type(environment).__name__} has no {name}.\nSet it to a Gymnasium space.")
        check_time_limit(environment.max_episode_steps)
        self.environment = environment
        is_team = isinstance(environment, JaxTeamEnvironment)
        self._values = TeamValues(environment, with_state) if is_team else AgentValues(environment)
        self.spaces = self._values.spaces
        # Each is used in several places, and jit traces it once.
        self._reset_one = jax.jit(self._begin_episode)
        self._step_one = jax.jit(self._step_episode)

    def reset(self, keys: jax.Array) -> tuple[EpisodeState, Nest]:
        """Starts an episode in one copy for each key, and returns their state and their observations."""
        if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key):
            # Suites keep plain keys in their states, and under vmap an `rbg` key ignores all but the first copy's.
            keys = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys)
        return jax.vmap(self._reset_one)(keys)

    def step(self, state: EpisodeState, actions: Nest) -> tuple[EpisodeState, BatchStep, Nest]:
        """Takes one action in each copy.

        Args:
            state: What `reset` or the previous `step` returned.
            actions: `[copies, ...]`.

        Returns:
            The next state; what the actions led to; and the observations to act on next, which are those of a new
            episode where `last` is true.
        """
        episodes, step = jax.vmap(self._step_one)(state, actions)
        restart = self._restart_each if jax.default_backend() == "cpu" else self._restart_together
        restarted, next_observations = restart(episodes, step.observation, step.last)
        return restarted._replace(info=episodes.info), step, next_observations

    def _restart_each(self, episodes: EpisodeState, observations: Nest, last: jax.Array) -> tuple[EpisodeState, Nest]:
        """Resets the copies that have ended one after another, as a reset may cost as much as many steps."""

        def restart_one(carry: tuple[jax.Array, EpisodeState, Nest]) -> tuple[jax.Array, EpisodeState, Nest]:
            is_waiting, episodes, _ = carry
            index = jnp.argmax(is_waiting)
            fresh = (False, *self._reset_one(episodes.next_key[index]))
            return jax.tree.map(
                lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, index, 0), carry, fresh
            )

        return jax.lax.while_loop(lambda carry: carry[0].any(), restart_one, (last, episodes, observations))[1:]

    def _restart_together(
        self, episodes: EpisodeState, observations: Nest, last: jax.Array
    ) -> tuple[EpisodeState, Nest]:
        """The same for an accelerator, which has many copies and resets them all about as fast as one."""

        def restart() -> tuple[EpisodeState, Nest]:
            fresh = jax.vmap(self._reset_one)(episodes.next_key)
            return jax.tree.map(functools.partial(where_rows, last), fresh, (episodes, observations))

        return jax.lax.cond(last.any(), restart, lambda: (episodes, observations))

    def _begin_episode(self, key: jax.Array) -> tuple[EpisodeState, Nest]:
        reset_key, step_key, next_key = jax.random.split(key, 3)
        result = _traced(self.environment.reset, reset_key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("a JaxEnvironment's reset() must return (state, observation).")
        state, observation = result
        observation = self._values.first_observation(state, observation)
        state = jax.tree.map(lambda leaf: _widened(leaf, leaf), state)
        episode = EpisodeState(state, jnp.int32(0), self._values.none_terminated, step_key, next_key, self._info(state))
        # A state may begin as integers and go on as floats, but a compiled loop needs one dtype throughout.
        action = specs.zeros(self.spaces.environment_spec().actions)
        while True:
            stepped, _ = jax.eval_shape(self._step_one, episode, action)
            if _dtypes(stepped) == _dtypes(episode):
                return episode, observation
            episode = jax.tree.map(_widened, episode, stepped)

    def _step_episode(self, episode: EpisodeState, action: Nest) -> tuple[EpisodeState, BatchStep]:
        key = jax.random.fold_in(episode.step_key, episode.steps)
        before = jax.tree.map(lambda leaf: leaf, episode.environment)  # A step may change its dictionaries in place.
        result = _traced(self.environment.step, before, self._values.decode_action(action), key)
        if not isinstance(result, tuple) or len(result) != 4:
            raise UsageError("a JaxEnvironment's step() must return (state, observation, reward, terminated).")
        _require_same_shapes(result[0], episode.environment)
        state = jax.tree.map(_widened, result[0], episode.environment)
        steps = episode.steps + 1
        limit = self.environment.max_episode_steps
        is_out_of_time = jnp.array(False) if limit is None else steps >= limit
        step, has_terminated = self._values.step(state, *result[1:], episode.has_terminated, is_out_of_time)
        info = self._info(state)
        return episode._replace(environment=state, steps=steps, has_terminated=has_terminated, info=info), step

    def _info(self, state: Nest) -> dict[str, jax.Array]:
        info = _traced(self.environment.info, state)
        if not isinstance(info, Mapping) or any(np.shape(value) for value in info.values()):
            raise UsageError("a JaxEnvironment's info() must return a dictionary of single numbers.")
        return {str(name): jnp.asarray(value, jnp.float32) for name, value in info.items()}


def _traced(method: Callable[..., Nest], *arguments: Nest) -> Nest:
    """Calls the environment, and explains the error of Python or NumPy code that wants a traced array's value."""
    try:
        return method(*arguments)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        place = user_place(traceback.extract_tb(error.__traceback__))
        raise UsageError(
            f"the environment needs the value of an array{place}, which is not known while JAX traces it.\n"
            "Use jnp.where or jax.lax.cond in place of `if`, and jax.numpy in place of NumPy."
        ) from error


def _widened(leaf: jax.typing.ArrayLike, other: Nest) -> jax.Array:
    """The leaf in a dtype that holds the other's values too, and that is not weak."""
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    return jax.lax.convert_element_type(array, jnp.result_type(array, other))


def _dtypes(pytree: Nest) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(pytree)]


def _require_same_shapes(state: Nest, before: Nest) -> None:
    def shapes(pytree: Nest) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree_util.tree_leaves_with_path(pytree)
        return {f"state{jax.tree_util.keystr(path)}": jnp.shape(leaf) for path, leaf in leaves}

    found, expected = shapes(state), shapes(before)
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise UsageError(
                f"the environment's {name} has shape {expected.get(name)} after reset(), but {found.get(name)} after "
                "step().\nGive the state the same entries and shapes throughout."
            )
    if jax.tree.structure(state) != jax.tree.structure(before):
        raise UsageError(
            f"the environment's state is {jax.tree.structure(before)} after reset(), but {jax.tree.structure(state)} "
            "after step().\nReturn the same kinds of container from both."
        )
