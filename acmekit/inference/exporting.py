"""A run's evaluation policy as a `jax.export` function, which needs nothing but JAX."""

import os

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from acmekit import protocols, specs
from acmekit.actors import Actor, Policy, PolicyInput
from acmekit.envs import Spaces
from acmekit.envs.multi_agent import TeamSpaces
from acmekit.errors import UsageError
from acmekit.inference.loading import load_trained
from acmekit.runs import RunDirectory
from acmekit.training.experiment import Experiment
from acmekit.types import Nest, row


def export_policy(out: str | os.PathLike[str], experiment: Experiment | None = None, *, best: bool = False) -> bytes:
    """The serialised function `(observation, reward, state) -> (action, state)`, in the environment's own spaces.

    The state is one float32 vector, and zeros start an episode. The arguments are those of `load_policy`.
    """
    agent, spaces, variables = load_trained(RunDirectory(out), experiment, best)
    policy = agent.make_evaluation_policy()
    actor = agent.make_plain_actor(policy, variables)
    if not (isinstance(policy, Policy) and _follows_its_policy(actor)):
        raise UsageError(
            f"a {type(actor).__name__} chooses its actions in Python, which cannot be exported.\n"
            "Put the choice into a Policy, or use acmekit.load_policy."
        )
    flat_memory, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], policy.initial_state))
    counts = np.array(variables.counts(), np.float32)

    def step(observation: Nest, reward: jax.Array, state: jax.Array) -> tuple[Nest, jax.Array]:
        time = state[0]  # The episode's steps so far. The rest is the policy's memory.
        memory = unravel(state[1:].astype(flat_memory.dtype))
        seen = jax.tree.map(lambda leaf: leaf[None], _encode(spaces, observation))
        if not policy.imputes_reward:
            reward = jnp.nan_to_num(reward)
        inputs = PolicyInput(seen, jnp.full((1, *agent.spec.rewards.shape), reward), jnp.zeros(1), *counts)
        key = jax.random.PRNGKey(time.astype(jnp.int32))
        output, _ = policy.compiled_step(variables.policy, memory, key, time[None] == 0, inputs)
        state = jnp.concatenate([time[None] + 1, ravel_pytree(output.state)[0].astype(jnp.float32)])
        return _decode(spaces, row(output.action, 0)), state

    observation = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.agent_dtype()), _by_agent(spaces))
    reward = jax.ShapeDtypeStruct((), np.float32)
    state = jax.ShapeDtypeStruct((1 + flat_memory.size,), np.float32)
    exported = jax.export.export(jax.jit(step), platforms=["cpu", "cuda"])(observation, reward, state)
    return bytes(exported.serialize())


def _follows_its_policy(actor: protocols.Actor) -> bool:
    """Whether this is acmekit's own actor, with no override of how it chooses."""
    methods = ("select_action", "select_action_batch")
    return all(getattr(type(actor), name, None) is getattr(Actor, name) for name in methods)


def _by_agent(spaces: Spaces) -> Nest:
    """The leaves of the observation space, in the structure that the environment gives."""
    leaves = spaces.observation.leaves
    if not isinstance(spaces, TeamSpaces):
        return leaves
    return {str(agent): leaves[name] for name, group in spaces.members.items() for agent in group}


def _shifted(leaves: Nest, values: Nest, sign: int) -> Nest:
    """Adds or takes away each space's first category. Agents count from zero, and a space may start elsewhere."""
    return jax.tree.map(lambda leaf, x: x if leaf.kind == "Box" else x + sign * np.int32(leaf.low), leaves, values)


def _encode(spaces: Spaces, observation: Nest) -> Nest:
    seen = _shifted(_by_agent(spaces), observation, -1)
    if not isinstance(spaces, TeamSpaces):
        return seen
    joint = specs.zeros(spaces.environment_spec().observations)
    agents = {}
    for name, group in spaces.members.items():
        agents[name] = jax.tree.map(lambda *rows: jnp.stack(rows), *(seen[str(agent)] for agent in group))
    return joint | {"agents": agents, "presence": joint["presence"] + specs.ACTING}


def _decode(spaces: Spaces, action: Nest) -> Nest:
    action = _shifted(spaces.action.leaves, action, 1)
    if not isinstance(spaces, TeamSpaces):
        return action
    by_agent = {}
    for name, group in spaces.members.items():
        for index, agent in enumerate(group):
            by_agent[str(agent)] = action[name][index]
    return by_agent
