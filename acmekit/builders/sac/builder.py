"""SAC's builder."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput
from acmekit.adders import BatchAdder, NStepAdder
from acmekit.builders.base import read_presets
from acmekit.builders.off_policy import OffPolicyBuilder, counting_copies, transition_adder
from acmekit.builders.sac.config import SACConfig
from acmekit.builders.sac.loss import SACLosses
from acmekit.builders.sac.networks import SACNetworks, make_sac_networks
from acmekit.compiling import call_once, compiled_for_few_calls, split_once
from acmekit.learners import Loss, Losses, Part
from acmekit.learners.parts import PartNames
from acmekit.networks import TanhGaussian, as_network, to_bounds
from acmekit.networks.base import require_output
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


class SACBuilder(OffPolicyBuilder[SACNetworks, Policy]):
    """Soft actor-critic (Haarnoja et al., 2018)."""

    config: SACConfig
    config_class = SACConfig
    presets = read_presets("sac/presets.yaml")
    stochastic_policy = True
    action_kinds = ("Box",)

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        """Refuses unbounded actions, since the policy is scaled to the bounds."""
        specs.require_finite_bounds(environment_spec.actions)

    def make_replay_tables(
        self, environment_spec: EnvironmentSpec, policy: Policy | None = None
    ) -> list["replay.Table"]:
        """One uniform table of n-step transitions, with actions in the environment's bounds."""
        config = counting_copies(self.config)  # Hindsight stores each step several times.
        table = replay.Table(
            name=config.replay_table_name,
            sampler=replay.selectors.Uniform(),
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
        return transition_adder(replay_client, self.config)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SACNetworks:
        config = self.config
        return make_sac_networks(
            environment_spec,
            config.hidden_sizes,
            config.layer_norm,
            cnn=config.cnn,
            normalise=config.normalise_observations,
            critic_sizes=config.critic_sizes or [config.critic_width_factor * size for size in config.hidden_sizes],
            layers=config.layer_kind,
            dropout_rate=config.critic_dropout,
            quantiles=config.critic_quantiles,
        )

    def make_policy(self, networks: SACNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Policy:
        """Uniform actions for `random_steps`, then samples of the policy. In evaluation, its mode."""
        config = self.config
        specs.require_finite_bounds(environment_spec.actions)
        random_steps = float(config.min_replay_size if config.random_steps is None else config.random_steps)
        network = as_network(networks.policy)

        def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            if evaluation:
                action = TanhGaussian(*network.apply(params["policy"], inputs.observation)).mode()
            else:
                outputs = network.sample(params["policy"], jax.random.fold_in(key, 1), inputs.observation)
                sample, _ = TanhGaussian(*outputs).sample_and_log_prob(key)
                uniform = jax.random.uniform(key, sample.shape, minval=-1)
                action = jnp.where(inputs.actor_steps < random_steps, uniform, sample)
            return PolicyOutput(to_bounds(environment_spec.actions, action))

        def named_outputs(params: Nest, state: Nest, inputs: PolicyInput) -> dict[str, Nest]:
            mean, log_std = network.apply(params["policy"], inputs.observation)
            return {"mean": mean, "std": jnp.exp(log_std)}

        return Policy(step, outputs=named_outputs)

    def make_parts(
        self, random_key: jax.Array, networks: SACNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        """The policy, the critics with their slowly moving targets, and the temperature's logarithm."""
        config = self.config
        observation = specs.zeros(environment_spec.observations, 2)
        action = np.zeros((2, math.prod(environment_spec.actions.shape)), np.float32)
        value_shape = (2, config.critic_quantiles) if config.critic_quantiles else (2,)
        require_output(networks.policy, "policy", [action.shape, action.shape], observation)
        require_output(networks.critic, "critic", [value_shape], observation, action)

        num_critics = config.num_critics or (2 if config.twin_critics else 1)
        policy_key, *critic_keys = split_once(random_key, 1 + max(2, num_critics))
        init_critic = compiled_for_few_calls(networks.critic.init, policy_key, observation, action)
        critics = tuple(init_critic(key, observation, action) for key in critic_keys[:num_critics])
        policy = call_once(networks.policy.init, policy_key, observation)
        log_temperature = np.float32(math.log(config.initial_temperature))

        # Only those that were changed, as a subclass's own `optimizer()` may take no options.
        adam_options = {}
        if config.adamw_decay:
            adam_options["weight_decay"] = config.adamw_decay
        if config.adam_momentum_decay != SACConfig.adam_momentum_decay:
            adam_options["b1"] = config.adam_momentum_decay
        period = config.policy_update_period
        return {
            "policy": Part(policy, config.for_period(period).optimizer(**adam_options), acts=True, period=period),
            "critic": Part(
                critics,
                config.optimizer(**adam_options),
                target_period=1 if config.target_critics else None,
                target_rate=config.tau,
                reward_normaliser=config.reward_normaliser(),
            ),
            "log_temperature": Part(log_temperature, config.for_period(period).optimizer(), period=period),
        }

    def make_loss(self, networks: SACNetworks, environment_spec: EnvironmentSpec) -> Losses:
        losses = SACLosses(networks, self.config, environment_spec)
        by_part: dict[PartNames, Loss] = {
            "critic": losses.critic_loss,
            ("policy", "log_temperature"): losses.policy_loss,
        }
        return by_part
