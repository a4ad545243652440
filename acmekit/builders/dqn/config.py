"""DQN's settings."""

import dataclasses
from typing import Any, ClassVar, Literal

import optax

from acmekit.builders.config import QLearningConfig
from acmekit.builders.demonstrations import DemonstrationsConfig
from acmekit.builders.hindsight import HindsightConfig
from acmekit.errors import UsageError
from acmekit.settings import setting, spelled


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(DemonstrationsConfig, HindsightConfig, QLearningConfig):
    """DQN's settings. An item is an n-step transition."""

    item_settings: ClassVar = (
        "discount",
        "n_step",
        "max_abs_reward",
        "hindsight",
        "hindsight_strategy",
        "hindsight_goals",
    )
    """The settings that are built into stored items."""

    num_sgd_steps_per_step: int = 8
    max_gradient_norm: float | None = 10.0
    double_q: bool = setting(True, "The online network picks the next action, and the target network values it.")
    layer_norm: bool = setting(
        True, "Normalise the default network's hidden layers.", shapes_weights=True, default_networks_only=True
    )
    dueling_streams: bool = setting(
        False,
        "A dueling head's value and advantages each have their own last layer.",
        shapes_weights=True,
        default_networks_only=True,
    )
    adam_eps: float = setting(1e-8, "Adam's ε.", above=0)
    huber_loss_parameter: float = setting(1.0, "The error beyond which the loss is linear.", above=0)
    max_abs_reward: float | None = setting(None, "Clip each stored reward to this. Scores stay unclipped.", above=0)
    actor_priorities: bool = setting(False, "Actors give new items their error as priority, not the highest so far.")
    value_head: Literal["mean", "categorical", "quantile"] = setting(
        "mean",
        "What the network predicts of each action's return: its mean, or its distribution as in C51 or QR-DQN.",
        shapes_weights=True,
    )
    num_atoms: int = setting(
        51, "The atoms or quantiles of that distribution.", minimum=2, maximum=1_000, shapes_weights=True
    )
    return_bounds: tuple[float, float] | None = setting(
        None,
        "The lowest and highest atom of a categorical head. With none, they suit the normalised rewards.",
        shapes_weights=True,
    )
    munchausen: bool = setting(
        False, "Learn a soft policy's values, with its log-probability added to the reward.", shapes_weights=True
    )
    munchausen_alpha: float = setting(0.9, "The weight of that log-probability.", minimum=0, maximum=1)
    munchausen_temperature: float = setting(0.03, "That policy's temperature.", above=0)
    noisy_nets: bool = setting(
        False,
        "The default network's linear layers have learned noise, which explores.",
        shapes_weights=True,
        default_networks_only=True,
    )
    initial_noise_scale: float = setting(
        0.1, "The size of that noise at the start.", above=0, default_networks_only=True
    )
    epsilon_max_repeat: int = setting(
        1, "In training, a random action lasts up to this many steps (εz-greedy).", minimum=1, maximum=10_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.return_bounds and self.return_bounds[0] >= self.return_bounds[1]:
            raise UsageError(
                f"return_bounds must rise, but they are {self.return_bounds}.\n"
                f"Give {spelled('return_bounds')} the lowest discounted return of the task, then the highest."
            )

    def optimizer(self, learning_rate: float | None = None, **options: Any) -> optax.GradientTransformation:
        """Adam with this config's ε, decay and gradient limit."""
        return super().optimizer(learning_rate, **{"eps": self.adam_eps, **options})

    def algorithm_name(self) -> str:
        """The published algorithm that these settings make, or those that they mix."""
        is_rainbow = self.value_head == "categorical" and self.noisy_nets
        chosen = {
            "Munchausen": self.munchausen,
            "Rainbow": is_rainbow,
            "C51": self.value_head == "categorical" and not is_rainbow,
            "QR-DQN": self.value_head == "quantile",
            "NoisyNet": self.noisy_nets and not is_rainbow,
        }
        return "+".join(name for name, is_on in chosen.items() if is_on) or "DQN"

    def relies_on_reward_units(self) -> bool:
        """Whether rewards are clipped, or the returns' bounds are given."""
        return self.max_abs_reward is not None or self.return_bounds is not None

    def unused_settings(self) -> dict[str, str]:
        """The settings that have no effect with the others as they are, each with a phrase that says why."""
        unused = super().unused_settings()
        if self.value_head == "mean":
            unused["num_atoms"] = "without a categorical or quantile value_head"
        if self.value_head != "categorical":
            unused["return_bounds"] = "without a categorical value_head"
        if self.value_head == "categorical":
            unused["huber_loss_parameter"] = "with a categorical value_head"
        if self.munchausen:
            unused["double_q"] = "with munchausen"
        if not self.munchausen:
            unused |= dict.fromkeys(["munchausen_alpha", "munchausen_temperature"], "without munchausen")
        if not self.noisy_nets:
            unused["initial_noise_scale"] = "without noisy_nets"
        if not self.dueling:
            unused["dueling_streams"] = "without dueling"
        return unused
