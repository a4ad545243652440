"""A run's evaluation policy as a `jax.export` function, which needs nothing but JAX."""

import os
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from acmekit import specs
from acmekit.actors import Actor, Policy, PolicyInput
from acmekit.envs import Spaces
from acmekit.envs.multi_agent import TeamSpaces
from acmekit.errors import UsageError
from acmekit.launch import record
from acmekit.launch.agent import Agent
from acmekit.launch.experiment import Experiment
from acmekit.launch.loading import load_variables
from acmekit.runs import RunDirectory
from acmekit.types import Nest


def export_policy(out: str | os.PathLike[str], experiment: Experiment | None = None, *, best: bool = False) -> bytes:
    """The serialised function `(observation, reward, state) -> (action, state)`, in the environment's own spaces.

    The state is one float32 vector, and zeros start an episode.
    """
    directory = RunDirectory(out)
    spaces, variables = record.spaces_of(directory.config()), load_variables(directory, best)
    agent = Agent(experiment or record.rebuild(directory, needs_environment=False), spaces)
    policy = agent.builder.make_policy(agent.networks, agent.spec, evaluation=True)
    actor = agent.builder.make_actor(jax.random.PRNGKey(0), policy, agent.spec, variables, None)
    methods = ("select_action", "select_action_batch")
    if not (
        isinstance(policy, Policy) and all(getattr(type(actor), name, None) is getattr(Actor, name) for name in methods)
    ):
        raise UsageError(
            f"a {type(actor).__name__} chooses its actions in Python, which cannot be exported.\n"
            "Put the choice into a Policy, or use acmekit.load_policy."
        )
    initial = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], policy.initial_state)
    flat, unravel = ravel_pytree(initial)
    counts = np.array(variables.counts(), np.float32)

    def step(observation: Nest, reward: jax.Array, state: jax.Array) -> tuple[Nest, jax.Array]:
        time, seen = state[0], jax.tree.map(lambda leaf: leaf[None], _encode(spaces, observation))
        reward = reward if policy.imputes_reward else jnp.nan_to_num(reward)
        inputs = PolicyInput(seen, jnp.full((1, *agent.spec.rewards.shape), reward), jnp.zeros(1), *counts)
        key, memory = jax.random.PRNGKey(time.astype(jnp.int32)), unravel(state[1:].astype(flat.dtype))
        output, _ = policy.compiled_step(variables.policy, memory, key, time[None] == 0, inputs)
        state = jnp.concatenate([time[None] + 1, ravel_pytree(output.state)[0].astype(jnp.float32)])
        return _decode(spaces, jax.tree.map(lambda leaf: leaf[0], output.action)), state

    observation = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.agent_dtype()), _by_agent(spaces))
    rest = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((1 + flat.size,), np.float32)
    return bytes(jax.export.export(jax.jit(step), platforms=["cpu", "cuda"])(observation, *rest).serialize())


def _by_agent(spaces: Spaces) -> Nest:
    leaves = spaces.observation.leaves
    if not isinstance(spaces, TeamSpaces):
        return leaves
    return {str(agent): leaves[name] for name, group in spaces.members.items() for agent in group}


def _shifted(leaves: Nest, values: Nest, sign: int) -> Nest:
    """Agents count categories from zero, and a space may start elsewhere."""
    return jax.tree.map(lambda leaf, x: x if leaf.kind == "Box" else x + sign * np.int32(leaf.low), leaves, values)


def _encode(spaces: Spaces, observation: Nest) -> Nest:
    seen = _shifted(_by_agent(spaces), observation, -1)
    if not isinstance(spaces, TeamSpaces):
        return seen
    joint = specs.zeros(spaces.environment_spec().observations)
    agents = {
        name: jax.tree.map(lambda *rows: jnp.stack(rows), *(seen[str(agent)] for agent in group))
        for name, group in spaces.members.items()
    }
    return joint | {"agents": agents, "presence": joint["presence"] + specs.ACTING}


def _decode(spaces: Spaces, action: Nest) -> Nest:
    action = _shifted(spaces.action.leaves, action, 1)
    if not isinstance(spaces, TeamSpaces):
        return action
    slots: Any = ((name, index, agent) for name, group in spaces.members.items() for index, agent in enumerate(group))
    return {str(agent): action[name][index] for name, index, agent in slots}
