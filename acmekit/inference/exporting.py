"""A run's evaluation policy as a `jax.export` function, which needs nothing but JAX."""

import contextlib
import os
from collections.abc import Callable

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from acmekit import specs
from acmekit.actors import Policy, PolicyInput
from acmekit.actors.batching import require_follows_policy
from acmekit.config.experiment import Experiment
from acmekit.envs import Spaces
from acmekit.envs.running_statistics import RETURNS, normalises_observations
from acmekit.envs.task_values import normalising_function
from acmekit.envs.team_spaces import TeamSpaces
from acmekit.inference.loading import PolicyOptions, TrainedRun, open_trained
from acmekit.training import seeds
from acmekit.training.environments import make_evaluation_environments
from acmekit.types import Nest, row

_NO_ACTION = np.iinfo(np.int32).min


def export_policy(
    out: str | os.PathLike[str],
    experiment: Experiment | None = None,
    *,
    best: bool = False,
    step: int | None = None,
    sample: bool = False,
) -> bytes:
    """The serialised function `(observation, reward, state) -> (action, state)`, in the environment's own spaces.

    The state is one float32 vector, and zeros start an episode. Dictionary keys are strings. Where the run took its
    masks from `info` or `action_masks()`, an observation is `{"observation": ..., "action_mask": ...}`. With `sample`,
    the function has a fourth argument, the episode's int32 seed. The other arguments are those of `load_policy`.
    """
    options = PolicyOptions(best=best, step=step, sample=sample)
    with open_trained(out, experiment, options, load_environments="if normalising") as trained:
        return bytes(_export(trained, options.sample).serialize())


def versions_that_load() -> str:
    """Says which versions of JAX load what this one exports, and what to do for another."""
    return (
        f"It loads in JAX {jax.__version__}, and in the JAX releases of the following six months.\n"
        "For any other JAX, install acmekit beside it and export the run again there."
    )


def _export(trained: TrainedRun, sample: bool) -> jax.export.Exported:
    agent, spaces, variables = trained.agent, trained.spaces, trained.variables
    policy = agent.make_evaluation_policy(sample)
    require_follows_policy(agent.make_plain_actor(policy, variables), policy, "be exported")
    assert isinstance(policy, Policy)
    normalise = _normalising_function(trained)
    variances = [np.mean(each["var"]) for each in variables.normalisers if each["name"] == RETURNS]
    reward_unit = float(np.sqrt(np.prod(variances))) or 1.0  # NormalizeReward divides by it.
    flat_memory, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], policy.initial_state))
    counts = np.array(variables.counts(), np.float32)
    leaves = _observation_leaves(spaces)

    def act(observation: Nest, reward: jax.Array, state: jax.Array, seed: Nest = 0) -> tuple[Nest, jax.Array]:
        time = state[0]  # The episode's steps so far. The rest is the policy's memory.
        memory = unravel(state[1:].astype(flat_memory.dtype))
        seen = _encode(spaces, normalise(_with_own_keys(leaves, observation)))
        seen = jax.tree.map(lambda leaf: leaf[None], seen)  # A batch of one.
        reward /= reward_unit
        if not policy.imputes_reward:
            reward = jnp.nan_to_num(reward)
        inputs = PolicyInput(seen, jnp.full((1, *agent.spec.rewards.shape), reward), jnp.zeros(1), *counts)
        key = jax.random.fold_in(jax.random.PRNGKey(seed), time.astype(jnp.int32))
        output, _ = policy.compiled_step(variables.policy, memory, key, time[None] == 0, inputs)
        state = jnp.concatenate([time[None] + 1, ravel_pytree(output.state)[0].astype(jnp.float32)])
        action = _with_text_keys(_decode(spaces, row(output.action, 0)))
        return _only_if_finite(observation, action), state

    arguments = [
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.agent_dtype), _with_text_keys(leaves)),
        jax.ShapeDtypeStruct((), np.float32),
        jax.ShapeDtypeStruct((1 + flat_memory.size,), np.float32),
    ]
    if sample:
        arguments.append(jax.ShapeDtypeStruct((), np.int32))
    return jax.export.export(jax.jit(act), platforms=["cpu", "cuda"])(*arguments)


def _normalising_function(trained: TrainedRun) -> Callable[[Nest], Nest]:
    """What turns the task's observation into the one that the policy saw."""
    statistics = trained.variables.normalisers
    if not normalises_observations(statistics):
        return lambda observation: observation
    own_seeds = seeds.derive(0, seeds.PROBE)
    with contextlib.closing(make_evaluation_environments(trained.experiment, own_seeds, trained.spaces)) as batch:
        return normalising_function(batch.originals[0], statistics)


def _only_if_finite(observation: Nest, action: Nest) -> Nest:
    """The action or, as an exported function cannot raise, one in no space if the observation is not finite."""
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(observation)]).all()
    return jax.tree.map(lambda x: jnp.where(is_finite, x, np.nan if x.dtype.kind == "f" else _NO_ACTION), action)


def _observation_leaves(spaces: Spaces) -> Nest:
    """The leaves of the observation space, in the structure that the environment gives."""
    leaves = spaces.observation.leaves
    if not isinstance(spaces, TeamSpaces):
        return leaves
    return {str(agent): leaves[name] for name, group in spaces.members.items() for agent in group}


def _text_key(key: str | int) -> str:
    return "observation" if key == specs.UNMASKED else str(key)


def _with_text_keys(pytree: Nest) -> Nest:
    """The pytree with the keys that the exported function has. JAX can serialise only strings."""
    if isinstance(pytree, dict):
        return {_text_key(key): _with_text_keys(child) for key, child in pytree.items()}
    return tuple(map(_with_text_keys, pytree)) if isinstance(pytree, tuple) else pytree


def _with_own_keys(leaves: Nest, pytree: Nest) -> Nest:
    """Undoes `_with_text_keys`, for a pytree that had the structure of `leaves`."""
    if isinstance(leaves, dict):
        return {key: _with_own_keys(child, pytree[_text_key(key)]) for key, child in leaves.items()}
    return tuple(map(_with_own_keys, leaves, pytree)) if isinstance(leaves, tuple) else pytree


def _shifted(leaves: Nest, values: Nest, sign: int) -> Nest:
    """Adds or takes away each space's first category. Agents count from zero, and a space may start elsewhere."""
    return jax.tree.map(lambda leaf, x: x if leaf.kind == "Box" else x + sign * np.int32(leaf.low), leaves, values)


def _encode(spaces: Spaces, observation: Nest) -> Nest:
    seen = _shifted(_observation_leaves(spaces), observation, -1)
    if not isinstance(spaces, TeamSpaces):
        return seen
    joint = specs.zeros(spaces.environment_spec().observations)
    agents = {}
    for name, group in spaces.members.items():
        agents[name] = jax.tree.map(lambda *rows: jnp.stack(rows), *(seen[str(agent)] for agent in group))
    return joint | {"agents": agents, specs.PRESENCE: joint[specs.PRESENCE] + specs.ACTING}


def _decode(spaces: Spaces, action: Nest) -> Nest:
    action = _shifted(spaces.action.leaves, action, 1)
    if not isinstance(spaces, TeamSpaces):
        return action
    by_agent = {}
    for name, group in spaces.members.items():
        for index, agent in enumerate(group):
            by_agent[str(agent)] = action[name][index]
    return by_agent
