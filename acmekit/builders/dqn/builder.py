"""DQN's builder."""

import jax

from acmekit import replay, specs
from acmekit.actors import Policy
from acmekit.adders import BatchAdder, NStepAdder
from acmekit.builders.base import read_presets
from acmekit.builders.dqn.config import DQNConfig
from acmekit.builders.dqn.heads import make_head
from acmekit.builders.dqn.loss import DQNLoss
from acmekit.builders.dqn.networks import DQNNetworks, make_dqn_networks, q_network
from acmekit.builders.dqn.policy import epsilon_greedy_policy
from acmekit.builders.off_policy import OffPolicyBuilder, counting_copies, transition_adder
from acmekit.compiling import call_once
from acmekit.learners import Losses, Part
from acmekit.networks.base import check_action_mask, require_output
from acmekit.specs import EnvironmentSpec


class DQNBuilder(OffPolicyBuilder[DQNNetworks, Policy]):
    """DQN (Mnih et al., 2015), with double Q, a dueling head, n-step returns and prioritised replay."""

    config: DQNConfig
    config_class = DQNConfig
    presets = read_presets("dqn/presets.yaml")
    action_kinds = ("Discrete",)
    obeys_action_masks = True

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        check_action_mask(environment_spec.observations, environment_spec.actions.num_values)

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: Policy | None = None
    ) -> list["replay.Table"]:
        """One prioritised table of n-step transitions."""
        config = counting_copies(self.config)  # Hindsight stores each step several times.
        table = replay.Table(
            name=config.replay_table_name,
            sampler=replay.selectors.Prioritized(config.priority_exponent),
            remover=replay.selectors.Fifo(),
            max_size=config.max_replay_size,
            rate_limiter=replay.ratio_limiter(config),
            signature=NStepAdder.signature(environment_spec, self.extras_spec(environment_spec, policy)),
        )
        return self.with_demonstrations(table, environment_spec)

    def make_adder(
        self,
        replay_client: replay.ReplayClient,
        environment_spec: EnvironmentSpec | None = None,
        policy: Policy | None = None,
    ) -> BatchAdder:
        return transition_adder(replay_client, self.config, self.config.max_abs_reward)

    def make_networks(self, environment_spec: EnvironmentSpec) -> DQNNetworks:
        config = self.config
        return make_dqn_networks(
            environment_spec,
            config.hidden_sizes,
            config.dueling,
            config.layer_norm,
            cnn=config.cnn,
            normalise=config.normalise_observations,
            per_action=None if config.value_head == "mean" else config.num_atoms,
            noise_scale=config.initial_noise_scale if config.noisy_nets else 0.0,
            streams=config.dueling_streams,
        )

    def make_policy(self, networks: DQNNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Policy:
        """Epsilon-greedy on the action values, among the legal actions."""
        return epsilon_greedy_policy(q_network(networks), self.config, evaluation)

    def make_parts(
        self, random_key: jax.Array, networks: DQNNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        """The part "q", whose target is a periodic copy."""
        config = self.config
        network = q_network(networks)
        observation = specs.zeros(environment_spec.observations, 2)
        output_shape = (2, environment_spec.actions.num_values, *make_head(config).shape)
        require_output(network, "Q", [output_shape], observation)
        q = Part(
            params=call_once(network.init, random_key, observation),
            optimizer=config.optimizer(),
            acts=True,
            target_period=config.target_update_period,
            reward_normaliser=config.reward_normaliser(),
        )
        return {"q": q}

    def make_loss(self, networks: DQNNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return DQNLoss(q_network(networks), self.config)
