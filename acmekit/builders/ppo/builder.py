"""PPO's builder."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, sequence_policy
from acmekit.adders import UnrollAdder
from acmekit.builders.base import Builder
from acmekit.builders.ppo.config import PPOConfig
from acmekit.builders.ppo.loss import FIRST_RETURN_STATISTICS, RETURN_STATISTICS, ProximalLoss, as_returns
from acmekit.builders.preset_files import read_presets
from acmekit.builders.sequences import initial_weights, reward_part
from acmekit.learners import Losses, Minibatcher, Part
from acmekit.networks import SequenceNetworks, action_mask, make_ppo_networks, mask_logits
from acmekit.networks.distributions import check_actions, from_logits, num_logits, parameters_of, to_bounds
from acmekit.normalisers.rewards import in_own_units
from acmekit.specs import EnvironmentSpec
from acmekit.types import REWARD_STATISTICS, Nest


class PPOBuilder(Builder[SequenceNetworks, Policy]):
    """Proximal policy optimisation (Schulman et al., 2017)."""

    config: PPOConfig
    config_class = PPOConfig
    presets = read_presets("ppo/presets.yaml")
    stochastic_policy = True
    action_kinds = ("Discrete", "MultiDiscrete", "Box")
    obeys_action_masks = True
    on_policy = True
    default_num_envs = 8

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        """Refuses an `action_mask` that does not fit the actions, and an unbounded Box."""
        check_actions(environment_spec)

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: Policy | None = None
    ) -> list["replay.Table"]:
        """One queue of unrolls. The learner empties it as it fills, so a rollout may be larger."""
        config = self.config
        extras_spec = self.extras_spec(environment_spec, policy)
        signature = UnrollAdder.signature(environment_spec, extras_spec, config.unroll_length)
        return [replay.Table.queue(config.replay_table_name, max(64, config.num_unrolls), signature=signature)]

    def make_adder(
        self,
        replay_client: replay.ReplayClient,
        environment_spec: EnvironmentSpec | None = None,
        policy: Policy | None = None,
    ) -> UnrollAdder:
        """An adder of unrolls that run on across episodes."""
        return UnrollAdder(replay_client, self.config.unroll_length, self.config.replay_table_name)

    def make_dataset_iterator(self, replay_client: replay.ReplayClient) -> Iterator[replay.ReplaySample]:
        """Whole rollouts, with equally many unrolls from each environment."""
        client = replay.as_client(replay_client)
        each = math.ceil(self.config.num_unrolls / client.num_environments)
        return client.dataset(self.config.replay_table_name, each * client.num_environments)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SequenceNetworks:
        """The default network, which gives the logits and the value."""
        config = self.config
        return make_ppo_networks(
            environment_spec,
            config.hidden_sizes,
            config.lstm_size if config.recurrent else None,
            activation=config.activation,
            cnn=config.cnn,
            normalise=config.normalise_observations,
        )

    def make_policy(
        self, networks: SequenceNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        """Samples of the policy or, in evaluation, its mode. It records each action's log-probability."""
        spec = environment_spec.actions
        is_box = specs.action_kind(spec) == "Box"

        def choose(
            outputs: tuple[jax.Array, jax.Array], inputs: PolicyInput, key: jax.Array
        ) -> tuple[jax.Array, dict[str, Nest]]:
            distribution = from_logits(spec, mask_logits(outputs[0], action_mask(inputs.observation)))
            sample = distribution.mode() if evaluation else distribution.sample(key)
            version = jnp.full(len(sample), inputs.learner_steps)
            extras = {"log_prob": distribution.log_prob(sample), "learner_steps": version}
            if is_box:
                return to_bounds(spec, sample), extras | {"unclipped_action": sample}
            return sample, extras

        def show(params: Nest, outputs: tuple[jax.Array, jax.Array], inputs: PolicyInput) -> dict[str, Nest]:
            shown = parameters_of(spec, mask_logits(outputs[0], action_mask(inputs.observation)))
            if RETURN_STATISTICS in params or REWARD_STATISTICS not in params:  # Without those, it has no known scale.
                returns = as_returns(params.get(RETURN_STATISTICS), outputs[1])
                shown["value"] = in_own_units(params, returns, self.config.discount)
            return shown

        extras_spec = {"log_prob": specs.Array((), np.float32), "learner_steps": specs.Array((), np.float32)}
        if is_box:
            extras_spec["unclipped_action"] = specs.Array((math.prod(spec.shape),), np.float32)
        return sequence_policy(
            networks, environment_spec, "network", choose, extras_spec, explores=not evaluation, show=show
        )

    def make_parts(
        self, random_key: jax.Array, networks: SequenceNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        """The part "network", the statistics of the returns and, if the network is recurrent, the typical reward."""
        config = self.config
        params = initial_weights(random_key, networks, environment_spec, [(num_logits(environment_spec.actions),), ()])
        normaliser = config.reward_normaliser()
        parts = {
            "network": Part(params, config.optimizer(eps=config.adam_eps), acts=True, reward_normaliser=normaliser)
        }
        if normaliser:
            parts[RETURN_STATISTICS] = Part(FIRST_RETURN_STATISTICS, acts=True)
        return parts | reward_part(networks)

    def make_minibatcher(self, networks: SequenceNetworks, environment_spec: EnvironmentSpec) -> Minibatcher:
        """Estimates a rollout's advantages once, and shuffles its steps for each epoch."""
        return ProximalLoss(networks, self.config, environment_spec).minibatches

    def make_loss(self, networks: SequenceNetworks, environment_spec: EnvironmentSpec) -> Losses:
        """The clipped objective and the values' squared error, less an entropy bonus."""
        return ProximalLoss(networks, self.config, environment_spec).loss
