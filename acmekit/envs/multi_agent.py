"""PettingZoo parallel environments, as one environment with a fixed slot for each agent.

Like agents form a group, whose arrays are stacked, so that neither Reverb's columns nor compile time grow with
their number. An observation is `{"agents": {group: [agent, ...]}, "presence": [slot], "state": ...}`, an action is
`{group: [agent, ...]}`, and rewards and discounts are `[slot]`. Slots follow the groups in sorted order.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pettingzoo

from acmekit import specs
from acmekit.envs.adapters import STEP_RESULT, Environment, returned, scalar
from acmekit.envs.spaces import Space, Spaces
from acmekit.errors import RunError, UsageError
from acmekit.types import Nest, row, stack


@dataclasses.dataclass(frozen=True)
class TeamSpaces(Spaces):
    """`observation` and `action` hold one agent's space for each group."""

    members: dict[str, list[Any]]
    state: Space | None

    @classmethod
    def of(cls, environment: Any) -> "TeamSpaces":
        if not getattr(environment, "possible_agents", None):
            raise UsageError("the environment has no possible_agents.\nList every agent that can appear there.")
        agents = [agent.item() if isinstance(agent, np.generic) else agent for agent in environment.possible_agents]
        if any(type(agent) not in (str, int) for agent in agents) or len(set(agents)) < len(agents):
            raise UsageError(f"possible_agents must be distinct strings or integers, but it is {agents!r:.80}.")
        members: dict[str, list[Any]] = {}
        leaves: dict[str, Any] = {}
        for agent in agents:
            own = (
                Space.of(environment.observation_space(agent)).leaves,
                Space.of(environment.action_space(agent), True).leaves,
            )
            # The name counts too: a hunter and its prey may have the same spaces.
            name = re.sub(r"[_\- ]?\d+$", "", str(agent)) or "agent"
            while leaves.setdefault(name, own) != own:
                name += "+"
            members.setdefault(name, []).append(agent)
        observation, action = (Space({name: pair[index] for name, pair in leaves.items()}) for index in (0, 1))
        return cls(observation, action, dict(sorted(members.items())), _state_space(environment))

    @property
    def agents(self) -> list[Any]:
        return [agent for group in self.members.values() for agent in group]

    def environment_spec(self) -> specs.EnvironmentSpec:
        def stacked(space: Space) -> Nest:
            each = space.spec()
            return {name: specs.stacked(each[name], len(group)) for name, group in self.members.items()}

        slots = (len(self.agents),)
        observations = {
            "agents": stacked(self.observation),
            "presence": specs.BoundedArray(slots, np.int8, 0, specs.ACTING),
        }
        observations |= {"state": self.state.spec()} if self.state else {}
        rewards, discounts = specs.Array(slots, np.float32), specs.BoundedArray(slots, np.float32, 0, 1)
        return specs.EnvironmentSpec(observations, stacked(self.action), rewards, discounts)

    @functools.cached_property
    def _blank(self) -> Nest:
        return specs.zeros({"agents": self.observation.spec(), "state": self.state and self.state.spec()})

    def encode_observation(self, observation: Any, leaving: Collection[Any] = (), state: Any = None) -> Nest:
        """Agents without an observation are absent."""
        if not isinstance(observation, Mapping):
            raise RunError(f"the observation is {observation!r:.80}, but it must be a dictionary by agent.")
        if set(observation).isdisjoint(self.agents):  # Further entries, such as "common", are ignored.
            self.require_known(observation)
        groups = {}
        for name, group in self.members.items():
            space, blank = Space(self.observation.leaves[name]), self._blank["agents"][name]
            rows = [
                space.encode(observation[each], name=f"observation/{each}") if each in observation else blank
                for each in group
            ]
            groups[name] = stack(rows)
        presence = [
            specs.ABSENT if each not in observation else specs.LEAVING if each in leaving else specs.ACTING
            for each in self.agents
        ]
        joint = {"agents": groups, "presence": np.array(presence, np.int8)}
        if self.state:
            joint["state"] = self._blank["state"] if state is None else self.state.encode(state, name="state")
        return joint

    def decode_action(self, action: Nest, observation: Any) -> dict[Any, Any]:
        """The actions of the agents in `observation`."""
        return {
            agent: Space(self.action.leaves[name]).decode(row(action[name], index))
            for name, group in self.members.items()
            for index, agent in enumerate(group)
            if agent in observation
        }

    def require_known(self, agents: Collection[Any]) -> None:
        if strangers := set(agents).difference(self.agents):
            raise RunError(
                f"the agent {strangers.pop()!r} is not in the environment's possible_agents.\n"
                "Each agent has a fixed slot, so list every one that can appear there from the start."
            )

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"members": self.members, "state": self.state and self.state.to_json()}


def _state_space(environment: Any) -> Space | None:
    offered = getattr(type(environment.unwrapped), "state", None)
    if offered in (pettingzoo.ParallelEnv.state, pettingzoo.AECEnv.state):  # These raise NotImplementedError.
        return None
    try:
        return Space.of(getattr(environment, "state_space", None))
    except UsageError:
        return None


def spaces_from_json(node: dict[str, Any]) -> Spaces:
    observation, action = Space.from_json(node["observation"]), Space.from_json(node["action"])
    if "members" not in node:
        return Spaces(observation, action)
    return TeamSpaces(observation, action, node["members"], node["state"] and Space.from_json(node["state"]))


class TeamEnvironment(Environment):
    spaces: TeamSpaces

    def __init__(self, original: Any, seed: int | None) -> None:
        super().__init__(original, TeamSpaces.of(original), seed)

    def without_state(self) -> Environment:
        self.spaces = dataclasses.replace(self.spaces, state=None)
        self._spec = self.spaces.environment_spec()
        return self

    def _reset(self, seed: int | None) -> Nest:
        observations, infos = returned(self.original.reset(seed=seed), "reset", "observations, infos")
        for info in infos.values() if isinstance(infos, Mapping) else ():
            self._note_mask_in(info)
        return self._observe(observations, gone=(), leaving=())

    def _step(self, action: Nest) -> tuple[Nest, Any, Any, bool]:
        acted = self._acting
        result = self.original.step(self.spaces.decode_action(action, acted))
        observations, rewards, terminated, truncated, infos = returned(result, "step", STEP_RESULT)
        if not all(isinstance(part, Mapping) for part in result):
            raise RunError(f"the environment's step() must return five dictionaries by agent, not {result!r:.80}.")
        gone = {agent for agent, has_ended in terminated.items() if has_ended}
        leaving = {agent for agent, has_ended in truncated.items() if has_ended} - gone
        if unseen := (leaving & acted).difference(observations):
            self._warn_once(
                f"agent {unseen.pop()!r} was truncated with no final observation, so it counts as terminated"
            )
        observation = self._observe(observations, gone, leaving)
        reward = np.array([scalar(rewards.get(agent, 0.0)) for agent in self.spaces.agents])
        # Only an agent that is seen after its step has something to bootstrap from.
        discount = (observation["presence"] != specs.ABSENT).astype(np.float32)
        if not self._acting:
            pairs = ((agent, info) for agent, info in infos.items() if isinstance(info, Mapping))
            self.info = {f"{key}/{agent}": value for agent, info in pairs for key, value in info.items()}
        return observation, reward, discount, not self._acting

    def _observe(self, observations: Mapping[Any, Any], gone: Collection[Any], leaving: Collection[Any]) -> Nest:
        self.spaces.require_known(self.original.agents)
        self._acting = {agent for agent in self.original.agents if agent not in gone and agent not in leaving}
        if unseen := self._acting.difference(observations):
            raise RunError(f"the agent {unseen.pop()!r} is in the environment's agents, but was given no observation.")
        seen = {agent: value for agent, value in observations.items() if agent in self._acting or agent in leaving}
        return self.spaces.encode_observation(seen, leaving, self.original.state() if self.spaces.state else None)
