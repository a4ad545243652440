"""R2D2 (Kapturowski et al., 2019)."""

import dataclasses
from typing import Any, Literal

import jax

from acmekit import replay
from acmekit.actors import Policy, PolicyInput, epsilon_greedy, exploration_rate, sequence_policy
from acmekit.adders import SequenceAdder
from acmekit.builders.base import Builder
from acmekit.builders.config import QLearningConfig
from acmekit.builders.sequences import (
    MAX_SEQUENCE_LENGTH,
    initial_weights,
    overlapping_adder,
    require_period,
    reward_part,
)
from acmekit.learners import Losses, Part, r2d2
from acmekit.networks import SequenceNetworks, action_mask, make_r2d2_networks
from acmekit.networks.base import check_action_mask
from acmekit.settings import setting
from acmekit.specs import EnvironmentSpec
from acmekit.types import Nest


@dataclasses.dataclass(frozen=True, kw_only=True)
class R2D2Config(QLearningConfig):
    """An item is a sequence, so sizes and the ratio count sequences."""

    batch_size: int = 32
    num_sgd_steps_per_step: int = 4
    max_gradient_norm: float | None = 10.0
    hidden_sizes: tuple[int, ...] = (64,)
    min_replay_size: int = 200
    max_replay_size: int = 20_000
    samples_per_insert: float | None = 8.0
    n_step: int = 5
    target_update_period: int = 50
    priority_exponent: float = 0.9
    importance_sampling_exponent: float = 0.6
    importance_sampling_anneal_updates: int = 0
    epsilon_per_actor: bool = True
    burn_in_length: int = setting(4, "Steps that only warm the memory.", minimum=0, maximum=MAX_SEQUENCE_LENGTH)
    trace_length: int = setting(
        16, "Steps of a sequence that are learned from.", minimum=1, maximum=MAX_SEQUENCE_LENGTH
    )
    sequence_period: int | None = setting(None, "Steps between sequences. With none, half the trace.", minimum=1)
    max_priority_weight: float = setting(
        0.9, "The largest error's share in a priority; the mean has the rest.", minimum=0, maximum=1
    )
    rescaling_epsilon: float = setting(1e-3, "The linear term of the value rescaling.", minimum=0)
    lstm_size: int = setting(64, "Units of the default network's LSTM.", minimum=1, maximum=2**14)
    cnn: Literal["nature", "resnet"] = setting("nature", "The default network's torso for images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_period(self.sequence_period, self.trace_length, "trace_length")

    @property
    def sequence_length(self) -> int:
        return self.burn_in_length + self.trace_length + 1


class R2D2Builder(Builder):
    config: R2D2Config
    config_class = R2D2Config
    action_kinds = ("Discrete",)
    default_num_envs = 8

    def check_environment(self, environment_spec: EnvironmentSpec) -> None:
        check_action_mask(environment_spec.observations, environment_spec.actions.num_values)

    def make_replay_tables(self, environment_spec: EnvironmentSpec, policy: Any = None) -> list["replay.Table"]:
        """One prioritised table of overlapping sequences, each with the recurrent state before its first step."""
        extras_spec = self.extras_spec(environment_spec, policy)
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Prioritized(self.config.priority_exponent),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=SequenceAdder.signature(environment_spec, extras_spec, self.config.sequence_length),
            )
        ]

    def make_adder(
        self, replay_client: Any, environment_spec: EnvironmentSpec | None = None, policy: Any = None
    ) -> SequenceAdder:
        return overlapping_adder(replay_client, self.config)

    def make_networks(self, environment_spec: EnvironmentSpec) -> SequenceNetworks:
        config = self.config
        return make_r2d2_networks(environment_spec, config.hidden_sizes, config.lstm_size, config.dueling, config.cnn)

    def make_policy(
        self, networks: SequenceNetworks, environment_spec: EnvironmentSpec, evaluation: bool = False
    ) -> Policy:
        def choose(q_values: jax.Array, inputs: PolicyInput, key: jax.Array) -> tuple[jax.Array, dict[str, Nest]]:
            epsilon = self.config.evaluation_epsilon if evaluation else exploration_rate(self.config, inputs)
            return epsilon_greedy(key, q_values, epsilon, action_mask(inputs.observation)), {}

        return sequence_policy(networks, environment_spec, "q", choose, {})

    def make_parts(
        self, random_key: jax.Array, networks: SequenceNetworks, environment_spec: EnvironmentSpec
    ) -> dict[str, Part]:
        params = initial_weights(random_key, networks, environment_spec, [(environment_spec.actions.num_values,)])
        q = Part(params, self.config.optimizer(), acts=True, target_period=self.config.target_update_period)
        return {"q": q, **reward_part(networks)}

    def make_loss(self, networks: SequenceNetworks, environment_spec: EnvironmentSpec) -> Losses:
        return r2d2.make_loss(networks, self.config)
