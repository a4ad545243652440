"""D4PG (Barth-Maron et al., 2018), as a plugin.

pip install experiments/d4pg
acmekit train d4pg Pendulum-v1 --launcher processes
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import UsageError, losses, replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput
from acmekit.adders import NStepAdder
from acmekit.builders import Builder, ReplayConfig, setting
from acmekit.learners import Batch, Losses, LossOutput, Parameters, Part
from acmekit.networks import Network, as_network, encode, from_bounds, head, mlp, to_bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class D4PGConfig(ReplayConfig):
    batch_size: int = 128
    num_sgd_steps_per_step: int = 8
    hidden_sizes: tuple[int, ...] = (128, 128)
    samples_per_insert: float | None = 64.0
    max_replay_size: int = 1_000_000
    n_step: int = setting(5, "Environment steps in each return.", minimum=1, maximum=1_000)
    sigma: float = setting(0.3, "The exploration noise's deviation, in half ranges.", minimum=0)
    tau: float = setting(0.01, "The online weights' share in each target update.", above=0, maximum=1)
    num_atoms: int = setting(51, "Returns to which the critic gives a probability.", minimum=2, maximum=1_000)
    min_return: float = setting(-150.0, "The lowest of those returns.")
    max_return: float = setting(150.0, "The highest of those returns.")
    priority_exponent: float = setting(0.6, "Items are drawn by priority to this power.", minimum=0, maximum=4)
    importance_sampling_exponent: float = setting(0.4, "The importance weights' exponent.", minimum=0, maximum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_return >= self.max_return:
            raise UsageError(
                f"min_return ({self.min_return:g}) must be below max_return ({self.max_return:g}).\n"
                "Set them to the range of the task's discounted returns."
            )


class D4PGNetworks(NamedTuple):
    policy: Network
    """Observations to flat actions within ±1."""
    critic: Network
    """Observations and such actions to a logit for each atom."""


def project(returns: jax.Array, probabilities: jax.Array, atoms: jax.Array) -> jax.Array:
    """Shares the probability of each return between the two atoms beside it (Bellemare et al., 2017)."""
    distances = jnp.abs(jnp.clip(returns, atoms[0], atoms[-1])[:, None] - atoms) / (atoms[1] - atoms[0])
    return probabilities @ jnp.maximum(0.0, 1 - distances)


class D4PGBuilder(Builder):
    """D4PG (Barth-Maron et al., 2018): a deterministic policy and a distributional critic."""

    config: D4PGConfig
    config_class = D4PGConfig
    action_kinds = ("Box",)
    presets: ClassVar = {"Pendulum-v1": {"steps": 20_000, "discount": 0.98, "min_return": -600, "max_return": 0}}

    def check_environment(self, environment_spec: specs.EnvironmentSpec) -> None:
        specs.require_finite_bounds(environment_spec.actions)

    def make_replay_tables(self, environment_spec: specs.EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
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

    def make_adder(self, replay_client: Any, environment_spec: Any = None, policy: Any = None) -> NStepAdder:
        return NStepAdder(replay_client, self.config.n_step, self.config.discount, self.config.replay_table_name)

    def make_networks(self, environment_spec: specs.EnvironmentSpec) -> D4PGNetworks:
        config = self.config
        size = math.prod(environment_spec.actions.shape)

        def policy(observation: Any) -> jax.Array:
            features = mlp(encode(environment_spec.observations, observation), config.hidden_sizes, layer_norm=True)
            return jnp.tanh(head(features, size, "action"))

        def critic(observation: Any, action: jax.Array) -> jax.Array:
            features = jnp.concatenate([encode(environment_spec.observations, observation), action], axis=-1)
            return head(mlp(features, config.hidden_sizes), config.num_atoms, "atoms")

        return D4PGNetworks(as_network(policy), as_network(critic))

    def make_policy(
        self, networks: D4PGNetworks, environment_spec: specs.EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        def step(params: Any, state: Any, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            action = networks.policy.apply(params["policy"], inputs.observation)
            if not evaluation:
                action += self.config.sigma * jax.random.normal(key, action.shape)
            return PolicyOutput(to_bounds(environment_spec.actions, action))

        return Policy(step)

    def make_parts(
        self, random_key: jax.Array, networks: D4PGNetworks, environment_spec: specs.EnvironmentSpec
    ) -> dict[str, Part]:
        config = self.config
        policy_key, critic_key = jax.random.split(random_key)
        observation = specs.zeros(environment_spec.observations, 1)
        action = np.zeros((1, math.prod(environment_spec.actions.shape)), np.float32)
        policy = jax.jit(networks.policy.init)(policy_key, observation)
        critic = jax.jit(networks.critic.init)(critic_key, observation, action)
        return {
            "policy": Part(policy, config.optimizer(), acts=True, target_period=1, target_rate=config.tau),
            "critic": Part(critic, config.optimizer(), target_period=1, target_rate=config.tau),
        }

    def make_loss(self, networks: D4PGNetworks, environment_spec: specs.EnvironmentSpec) -> Losses:
        config = self.config
        atoms = np.linspace(config.min_return, config.max_return, config.num_atoms, dtype=np.float32)

        def critic_loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
            items = batch.data
            a_t = networks.policy.apply(parameters.target["policy"], items.next_observation)
            p_t = jax.nn.softmax(networks.critic.apply(parameters.target["critic"], items.next_observation, a_t))
            returns = items.reward[:, None] + config.discount * items.discount[:, None] * atoms
            target = jax.vmap(project, (0, 0, None))(returns, p_t, jnp.asarray(atoms))
            a_tm1 = from_bounds(environment_spec.actions, items.action)
            logits = networks.critic.apply(parameters.online["critic"], items.observation, a_tm1)
            cross_entropy = -jnp.sum(target * jax.nn.log_softmax(logits), axis=-1)
            weights = losses.importance_weights(batch.probability, config.importance_sampling_exponent)
            metrics = {"q": jax.nn.softmax(logits) @ atoms}
            return LossOutput(jnp.mean(weights * cross_entropy), metrics, priorities=cross_entropy + 1e-6)

        def policy_loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
            action = networks.policy.apply(parameters.online["policy"], batch.data.observation)
            logits = networks.critic.apply(parameters.online["critic"], batch.data.observation, action)
            return LossOutput(-jnp.mean(jax.nn.softmax(logits) @ atoms))

        return {"critic": critic_loss, "policy": policy_loss}
