"""An off-policy actor-critic with a head that predicts the reward, and a log-probability that its actor records.

acmekit train experiments/auxiliary_head.py:AuxiliaryBuilder acmekit.testing:Match --steps 5000
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from acmekit import losses, replay, specs
from acmekit.actors import Policy, PolicyInput, PolicyOutput
from acmekit.adders import SequenceAdder
from acmekit.builders import Builder, ReplayConfig, setting
from acmekit.learners import Batch, Loss, LossOutput, Parameters, Part
from acmekit.networks import Network, as_network, encode, head, mlp, over_time


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuxiliaryConfig(ReplayConfig):
    batch_size: int = 16
    learning_rate: float = 3e-3
    min_replay_size: int = 32
    max_replay_size: int = 2_000
    samples_per_insert: float | None = 8.0
    sequence_length: int = setting(10, "Time steps of a sequence: its steps and the observation after them.", minimum=2)
    auxiliary_cost: float = setting(0.5, "The weight of the reward prediction's loss.", minimum=0)


def chosen(values: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, action[..., None], axis=-1)[..., 0]


class AuxiliaryBuilder(Builder):
    config: AuxiliaryConfig
    config_class = AuxiliaryConfig
    action_kinds = ("Discrete",)
    default_num_envs = 8

    def make_networks(self, environment_spec: specs.EnvironmentSpec) -> Network:
        size = environment_spec.actions.num_values

        def network(observation: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
            features = mlp(encode(environment_spec.observations, observation), self.config.hidden_sizes)
            log_probs = jax.nn.log_softmax(head(features, size, "logits"))
            return log_probs, head(features, 1, "value")[:, 0], head(features, size, "reward")

        return as_network(network)

    def make_policy(self, networks: Network, environment_spec: Any, evaluation: bool = False) -> Policy:
        def step(params: Any, state: Any, inputs: PolicyInput, key: jax.Array) -> PolicyOutput:
            log_probs = networks.apply(params["network"], inputs.observation)[0]
            action = log_probs.argmax(-1) if evaluation else jax.random.categorical(key, log_probs)
            return PolicyOutput(action, extras={"log_prob": chosen(log_probs, action)})

        # The one declaration of the new output. The signature reads it from here, and the adder is handed its values.
        return Policy(step, extras_spec={"log_prob": specs.Array((), np.float32)})

    def make_replay_tables(self, environment_spec: specs.EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        extras_spec = self.extras_spec(environment_spec, policy)
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Uniform(),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=SequenceAdder.signature(environment_spec, extras_spec, self.config.sequence_length),
            )
        ]

    def make_adder(self, replay_client: Any, environment_spec: Any = None, policy: Any = None) -> SequenceAdder:
        return SequenceAdder(replay_client, self.config.sequence_length, table=self.config.replay_table_name)

    def make_parts(self, random_key: jax.Array, networks: Network, environment_spec: Any) -> dict[str, Part]:
        params = jax.jit(networks.init)(random_key, specs.zeros(environment_spec.observations, 1))
        return {"network": Part(params, self.config.optimizer(), acts=True)}

    def make_loss(self, networks: Network, environment_spec: specs.EnvironmentSpec) -> Loss:
        def loss(parameters: Parameters, batch: Batch, key: jax.Array) -> LossOutput:
            weights = parameters.online["network"]
            steps = jax.tree.map(lambda leaf: leaf[:, :-1], batch.data)
            log_probs, values, rewards = over_time(lambda seen: networks.apply(weights, seen), batch.data.observation)
            log_prob = chosen(log_probs[:, :-1], steps.action)
            rho = jnp.exp(jax.lax.stop_gradient(log_prob) - steps.extras["log_prob"])
            errors, advantages = jax.vmap(losses.impala.vtrace)(
                values[:, :-1], values[:, 1:], steps.reward, self.config.discount * steps.discount, rho, steps.mask
            )
            by_step = {
                "policy_loss": -advantages * log_prob,
                "value_loss": 0.5 * errors**2,
                "reward_loss": (chosen(rewards[:, :-1], steps.action) - steps.reward) ** 2,
                "behaviour_log_prob": steps.extras["log_prob"],
            }
            metrics = {name: losses.masked_mean(value, steps.mask) for name, value in by_step.items()}
            total = metrics["policy_loss"] + metrics["value_loss"] + self.config.auxiliary_cost * metrics["reward_loss"]
            return LossOutput(total, metrics)

        return loss
