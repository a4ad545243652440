"""CQL's builder."""

import dataclasses
from typing import Any

import jax

from acmekit import specs
from acmekit.actors import Policy
from acmekit.builders.cql.config import CQLConfig
from acmekit.builders.cql.loss import with_cloning, with_discrete_penalty, with_sampled_penalty
from acmekit.builders.dqn import DQNBuilder
from acmekit.builders.offline import OfflineBuilder
from acmekit.builders.sac import SACBuilder
from acmekit.learners import Loss, Losses, Part
from acmekit.learners.parts import PartNames
from acmekit.networks import as_network
from acmekit.specs import EnvironmentSpec


class CQLBuilder(OfflineBuilder[Any, Policy]):
    """Conservative Q-learning (Kumar et al., 2020): DQN or SAC, with a penalty on the values of unseen actions.

    Its networks and parts are those of DQN for Discrete actions, and those of SAC for a Box.
    """

    config: CQLConfig
    config_class = CQLConfig
    action_kinds = ("Discrete", "Box")
    obeys_action_masks = True
    stochastic_policy = ("Box",)

    def _online_agent(self, environment_spec: EnvironmentSpec) -> DQNBuilder | SACBuilder:
        if specs.action_kind(environment_spec.actions) == "Box":
            return SACBuilder(self.config.for_sac())
        return DQNBuilder(self.config.for_dqn())

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        """Refuses an `action_mask` that does not fit the actions, and an unbounded Box."""
        self._online_agent(environment_spec).check_environment(environment_spec)

    def make_networks(self, environment_spec: EnvironmentSpec) -> Any:
        """The default Q-network, or policy and critic."""
        return self._online_agent(environment_spec).make_networks(environment_spec)

    def make_policy(self, networks: Any, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Policy:
        """The best legal action or, with a Box, samples of the policy and in evaluation its mode."""
        agent = self._online_agent(environment_spec)
        return agent.make_policy(networks, environment_spec, evaluation or isinstance(agent, DQNBuilder))

    def make_parts(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> dict[str, Part]:
        """The part "q", or else "policy", "critic" and "log_temperature"."""
        return self._online_agent(environment_spec).make_parts(random_key, networks, environment_spec)

    def make_loss(self, networks: Any, environment_spec: EnvironmentSpec) -> Losses:
        """The online agent's losses, with the penalty added to that of the values and, with a Box, cloning."""
        agent = self._online_agent(environment_spec)
        plain: Any = agent.make_loss(networks, environment_spec)
        if isinstance(agent, DQNBuilder):
            return with_discrete_penalty(plain, as_network(getattr(networks, "q", networks)), self.config)
        # The penalty sharpens the values and so the policy, whose entropy would then weigh on every target.
        without_entropy = SACBuilder(dataclasses.replace(agent.config, entropy_coefficient=0.0))
        hard: Any = without_entropy.make_loss(networks, environment_spec)
        policy_parts = ("policy", "log_temperature")
        by_part: dict[PartNames, Loss] = {
            "critic": with_sampled_penalty(hard["critic"], networks, self.config, environment_spec),
            policy_parts: with_cloning(plain[policy_parts], networks, self.config, environment_spec),
        }
        return by_part
