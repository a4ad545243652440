"""Soft actor-critic (Haarnoja et al., 2018)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput
from acmekit.adders import NStepAdder
from acmekit.builders.base import Builder
from acmekit.builders.config import ReplayConfig
from acmekit.compiling import call_once, compiled_for_few_calls
from acmekit.learners import Losses, Part, sac
from acmekit.networks import SACNetworks, TanhGaussian, make_sac_networks
from acmekit.networks.base import require_output
from acmekit.networks.distributions import to_bounds
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayConfig):
    batch_size: int = 128
    num_sgd_steps_per_step: int = 8
    hidden_sizes: tuple[int, ...] = (128, 128)
    samples_per_insert: float | None = 128.0
    max_replay_size: int = 1_000_000
    n_step: int = setting(1, "Environment steps in each return.", minimum=1, maximum=1_000)
    tau: float = setting(0.005, "The online critics' share in each target update.", above=0, maximum=1)
    entropy_coefficient: float | None = setting(None, "A fixed temperature. With none it is learned.", minimum=0)
    initial_temperature: float = setting(1.0, "The learned temperature's start.", above=0)
    target_entropy: float | None = setting(None, "The entropy aimed at. With none, minus the action's size.")
    reward_scale: float = setting(1.0, "Multiplies rewards in the loss.", above=0)
    random_steps: int | None = setting(
        None, "Environment steps of uniformly random actions at the start. With none, min_replay_size.", minimum=0
    )
    layer_norm: bool = setting(False, "Normalise the default critics' hidden layers.")
    importance_sampling_exponent: float = setting(
        0.4, "The importance weights' exponent, for a subclass that samples by priority.", minimum=0, maximum=1
    )


class SACBuilder(Builder):
    config: SACConfig
    config_class = SACConfig
    action_kinds = ("Box",)

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        specs.require_finite_bounds(environment_spec.actions)

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """One uniform table of n-step transitions, with actions in the environment's bounds."""
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Uniform(),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=NStepAdder.signature(environment_spec, self.extras_spec(environment_spec, policy)),
            )
        ]

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> NStepAdder:
        return NStepAdder(replay_client, self.config.n_step, self.config.discount, self.config.replay_table_name)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SACNetworks:
        return make_sac_networks(environment_spec, self.config.hidden_sizes, self.config.layer_norm)

    def make_policy(self, networks: SACNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False) -> Policy:
        config = self.config
        specs.require_finite_bounds(environment_spec.actions)
        random_steps = float(config.min_replay_size if config.random_steps is None else config.random_steps)

        def step(params: Nest, state: Nest, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            distribution = TanhGaussian(*networks.policy.apply(params["policy"], inputs.observation))
            action = distribution.mode()
            if not evaluation:
                uniform = jax.random.uniform(key, action.shape, minval=-1)
                action = jnp.where(inputs.actor_steps < random_steps, uniform, distribution.sample_and_log_prob(key)[0])
            return PolicyOutput(to_bounds(environment_spec.actions, action))

        return Policy(step)

    def make_parts(
        self, random_key: jax.Array, networks: SACNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        config = self.config
        observation = specs.zeros(environment_spec.observations, 2)
        action = np.zeros((2, math.prod(environment_spec.actions.shape)), np.float32)
        require_output(networks.policy, "policy", [action.shape, action.shape], observation)
        require_output(networks.critic, "critic", [(2,)], observation, action)
        policy_key, *critic_keys = jax.random.split(random_key, 3)
        init = compiled_for_few_calls(networks.critic.init, policy_key, observation, action)
        twins = tuple(init(key, observation, action) for key in critic_keys)
        return {
            "policy": Part(call_once(networks.policy.init, policy_key, observation), config.optimizer(), acts=True),
            "critic": Part(twins, config.optimizer(), target_period=1, target_rate=config.tau),
            "log_temperature": Part(np.float32(math.log(config.initial_temperature)), config.optimizer()),
        }

    def make_loss(self, networks: SACNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return sac.make_losses(networks, self.config, environment_spec)
