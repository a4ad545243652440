"""What a policy computes besides its action."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from acmekit import acme_compat
from acmekit.actors import Actor, Policy, PolicyInput
from acmekit.actors.policy import restarted
from acmekit.envs import Spaces
from acmekit.envs.team_spaces import TeamSpaces
from acmekit.training.weights import HeldVariables
from acmekit.types import CORE_STATE, Nest

# These are recorded for the learner, and are nothing that the network computed.
_BOOKKEEPING = (CORE_STATE, "learner_steps", "fingerprint")


class OutputReader:
    """Runs a policy from an actor's current state, and leaves that state alone."""

    def __init__(self, policy: Any, variables: HeldVariables, spaces: Spaces) -> None:
        self._policy = policy
        self._variables = variables
        self._spaces = spaces
        self._compiled = jax.jit(self._compute)

    def read(self, actor: object, observation: Nest, reward: np.ndarray, first: np.ndarray) -> dict[str, Any]:
        """The action, the extras and the policy's own outputs, each with a row for each environment."""
        acme_compat.require_follows_policy(actor, self._policy, "show its outputs")
        assert isinstance(actor, Actor)
        state, key = actor.state_and_key(len(first))
        steps, updates = np.array(self._variables.counts(), np.float32)
        inputs = PolicyInput(observation, reward, np.zeros(len(first), np.float32), steps, updates)  # type: ignore[arg-type]
        return jax.tree.map(np.array, self._compiled(self._variables.policy, state, key, first, inputs))

    def _compute(self, params: Nest, state: Nest, key: jax.Array, first: jax.Array, inputs: PolicyInput) -> Nest:
        policy: Policy = self._policy
        output, _ = policy.compiled_step(params, state, key, first, inputs)
        extras = output.extras
        if not isinstance(extras, Mapping):
            extras = {"extras": extras} if jax.tree.leaves(extras) else {}
        outputs = {name: value for name, value in extras.items() if name not in _BOOKKEEPING}
        if policy.outputs:
            outputs |= policy.outputs(params, *restarted(policy, state, inputs, first))
        return outputs | {"action": output.action}

    def in_own_spaces(self, outputs: dict[str, Any], observation: Nest) -> dict[str, Any]:
        """One row of `read`, with the action as the environment takes it, and with groups split into their agents."""
        action = self._spaces.decode_action(outputs["action"], observation)
        return {name: self._by_agent(value, 0) for name, value in outputs.items()} | {"action": action}

    def batch_in_own_spaces(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The same for all rows of `read`. With several agents, those that are absent have their rows too."""
        outputs = outputs | {"action": self._spaces.action.decode(outputs["action"])}
        return {name: self._by_agent(value, 1) for name, value in outputs.items()}

    def _by_agent(self, value: Nest, axis: int) -> Nest:
        members = self._spaces.members if isinstance(self._spaces, TeamSpaces) else {}
        if not (members and isinstance(value, Mapping) and value.keys() <= members.keys()):
            return value
        by_agent = {}
        for group, array in value.items():
            for index, agent in enumerate(members[group]):
                by_agent[agent] = np.take(array, index, axis)
        return by_agent
