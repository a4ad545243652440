"""CQL's builder."""

import dataclasses
from typing import Any

import jax

from acmekit import specs
from acmekit.actors import Policy
from acmekit.builders.cql.config import CQLConfig
from acmekit.builders.cql.loss import with_cloning, with_discrete_penalty, with_sampled_penalty
from acmekit.builders.dqn import DQNBuilder
from acmekit.builders.dqn.loss import DQNLoss
from acmekit.builders.dqn.networks import q_network
from acmekit.builders.offline import OfflineBuilder
from acmekit.builders.sac import SACBuilder
from acmekit.builders.sac.loss import SACLosses
from acmekit.learners import Loss, Losses, Part
from acmekit.learners.parts import PartNames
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
        self._online_agent(environment_spec).check_environment(environment_spec)

    def make_networks(self, environment_spec: EnvironmentSpec) -> Any:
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
        config, spec = self.config, environment_spec
        if specs.action_kind(spec.actions) != "Box":
            network = q_network(networks)
            return with_discrete_penalty(DQNLoss(network, config.for_dqn()), network, config)
        soft = SACLosses(networks, config.for_sac(), spec)
        # The penalty sharpens the values and so the policy, whose entropy would then weigh on every target.
        hard = SACLosses(networks, dataclasses.replace(config.for_sac(), entropy_coefficient=0.0), spec)
        by_part: dict[PartNames, Loss] = {
            "critic": with_sampled_penalty(hard.critic_loss, networks, config, spec),
            ("policy", "log_temperature"): with_cloning(soft.policy_loss, networks, config, spec),
        }
        return by_part
