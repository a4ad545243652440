"""PPO's settings."""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import optax

from acmekit.builders.config import MAX_SEQUENCE_LENGTH, NormalisingConfig
from acmekit.errors import UsageError
from acmekit.settings import setting, spelled


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(NormalisingConfig):
    """PPO's settings. An item is an unroll, and a rollout is the unrolls that one version of the weights makes."""

    item_settings: ClassVar = ("unroll_length",)
    """The settings that are built into stored items."""

    # Rollouts
    unroll_length: int = setting(
        128, "Consecutive steps of one environment in an unroll.", minimum=1, maximum=MAX_SEQUENCE_LENGTH
    )
    num_unrolls: int = setting(
        8, "Unrolls in a rollout. It is rounded up to a multiple of the run's environments.", minimum=1, maximum=2**16
    )

    # Optimisation
    batch_size: int = setting(128, "Environment steps in each gradient update.", minimum=1)
    learning_rate: float = 5e-4
    max_gradient_norm: float | None = 0.5
    adam_eps: float = setting(1e-5, "Adam's ε.", above=0)
    num_epochs: int = setting(10, "Passes over each rollout.", minimum=1, maximum=1_000)
    learning_rate_decay_steps: int | None = setting(
        None,
        "Environment steps over which the learning rate falls, whatever the number of updates.",
        minimum=1,
        schedule="steps",
    )
    sequence_length: int = setting(
        16, "With memory, the steps that a gradient goes back over. It must divide unroll_length.", minimum=1
    )

    # The loss
    gae_lambda: float = setting(0.95, "The λ of the advantage estimates.", minimum=0, maximum=1)
    clip_range: float = setting(0.2, "How far from 1 an action's probability ratio can go and still gain.", above=0)
    normalise_advantages: bool = setting(True, "Give each rollout's advantages a mean of 0 and a deviation of 1.")
    baseline_cost: float = setting(0.5, "The weight of the squared error of the values.", minimum=0)
    entropy_cost: float = setting(0.003, "The weight of the entropy bonus.", minimum=0)

    # The default network
    activation: Literal["tanh", "relu"] = setting(
        "tanh", "What follows the default network's hidden layers.", shapes_weights=True, default_networks_only=True
    )
    recurrent: bool = setting(
        False, "Give the default network an LSTM.", shapes_weights=True, default_networks_only=True
    )
    lstm_size: int = setting(
        64,
        "Units of that LSTM.",
        minimum=1,
        maximum=2**14,
        shapes_weights=True,
        default_networks_only=True,
        needs="recurrent",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_sgd_steps_per_step != 1:
            raise UsageError(
                "PPO makes all the updates of a rollout in one call, so num_sgd_steps_per_step has no effect.\n"
                f"Leave it out. {spelled('num_epochs')} and {spelled('batch_size')} set their number."
            )

    def optimizer(self, learning_rate: float | None = None, **options: Any) -> optax.GradientTransformation:
        """Adam with this config's gradient limit and decay. A decay in updates wins over one in steps."""
        if self.learning_rate_decay_updates or not self.learning_rate_decay_steps:
            return super().optimizer(learning_rate, **options)
        updates = max(1, self.learning_rate_decay_steps * self.num_epochs // self.batch_size)
        return dataclasses.replace(self, learning_rate_decay_updates=updates).optimizer(learning_rate, **options)

    def updates_per_step(self, num_envs: int) -> float:
        return self.num_epochs / self.batch_size

    def steps_before_learning(self, num_envs: int) -> int:
        return math.ceil(self.num_unrolls / num_envs) * num_envs * self.unroll_length
