"""DQN (Mnih et al., 2015), with double Q, a dueling head, n-step returns and prioritised replay."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from acme.types import Transition

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput, epsilon_greedy, exploration_rate
from acmekit.adders import NStepAdder
from acmekit.builders.base import Builder
from acmekit.builders.config import QLearningConfig
from acmekit.compiling import call_once
from acmekit.learners import Losses, Part, dqn
from acmekit.learners.priorities import MIN_PRIORITY
from acmekit.networks import DQNNetworks, action_mask, make_dqn_networks
from acmekit.networks.base import check_action_mask, require_output
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(QLearningConfig):
    num_sgd_steps_per_step: int = 8
    max_gradient_norm: float | None = 10.0
    double_q: bool = setting(True, "The online network picks the next action, and the target network values it.")
    layer_norm: bool = setting(True, "Normalise the default network's hidden layers.")
    huber_loss_parameter: float = setting(1.0, "The error beyond which the loss is linear.", above=0)
    max_abs_reward: float | None = setting(None, "Clip each stored reward to this. Scores stay unclipped.", above=0)
    actor_priorities: bool = setting(False, "Actors give new items their error as priority, not the highest so far.")


class DQNBuilder(Builder):
    config: DQNConfig
    config_class = DQNConfig
    action_kinds = ("Discrete",)

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        check_action_mask(environment_spec.observations, environment_spec.actions.num_values)

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """One prioritised table of n-step transitions."""
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Prioritized(self.config.priority_exponent),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=NStepAdder.signature(environment_spec, self.extras_spec(environment_spec, policy)),
            )
        ]

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> NStepAdder:
        config = self.config
        return NStepAdder(
            replay_client, config.n_step, config.discount, config.replay_table_name, config.max_abs_reward
        )

    def make_networks(self, environment_spec: EnvironmentSpec) -> DQNNetworks:
        config = self.config
        return make_dqn_networks(environment_spec, config.hidden_sizes, config.dueling, config.layer_norm)

    def make_policy(self, networks: Any, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Policy:
        config, networks = self.config, _as_networks(networks)

        def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            epsilon = config.evaluation_epsilon if evaluation else exploration_rate(config, inputs)
            q_values = networks.q.apply(params["q"], inputs.observation)
            return PolicyOutput(epsilon_greedy(key, q_values, epsilon, action_mask(inputs.observation)))

        def priorities(params: Nest, items: Transition) -> jax.Array:
            return jnp.abs(dqn.td_errors(networks, config, params["q"], params["q"], items)[0]) + MIN_PRIORITY

        return Policy(step, priorities=priorities if config.actor_priorities else None)

    def make_parts(self, random_key: jax.Array, networks: Any, environment_spec: EnvironmentSpec) -> dict[str, Part]:
        q, observation = _as_networks(networks).q, specs.zeros(environment_spec.observations, 2)
        require_output(q, "Q", [(2, environment_spec.actions.num_values)], observation)
        params = call_once(q.init, random_key, observation)
        return {"q": Part(params, self.config.optimizer(), acts=True, target_period=self.config.target_update_period)}

    def make_loss(self, networks: Any, environment_spec: EnvironmentSpec) -> Losses:
        return dqn.make_loss(_as_networks(networks), self.config)


def _as_networks(networks: Any) -> DQNNetworks:
    return networks if hasattr(networks, "q") else DQNNetworks(networks)
