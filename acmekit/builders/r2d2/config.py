"""R2D2's settings."""

import dataclasses
from typing import ClassVar

from acmekit.builders.config import MAX_SEQUENCE_LENGTH, NormalisingConfig, check_sequence_period
from acmekit.builders.off_policy import OffPolicyConfig
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class R2D2Config(OffPolicyConfig, NormalisingConfig):
    """R2D2's settings. An item is a sequence, so sizes and the ratio count sequences."""

    item_settings: ClassVar = ("burn_in_length", "trace_length")
    """The settings that are built into stored items."""

    # Sequences
    burn_in_length: int = setting(4, "Steps that only warm the memory.", minimum=0, maximum=MAX_SEQUENCE_LENGTH)
    trace_length: int = setting(
        16, "Steps of a sequence that are learned from.", minimum=1, maximum=MAX_SEQUENCE_LENGTH
    )
    sequence_period: int | None = setting(None, "Steps between sequences. With none, half the trace.", minimum=1)

    # Prioritised replay
    min_replay_size: int = 200
    max_replay_size: int = 20_000
    samples_per_insert: float | None = 8.0
    priority_exponent: float = setting(
        0.9, "Sequences are drawn by priority to this power; 0 is uniform.", minimum=0, maximum=4
    )
    max_priority_weight: float = setting(
        0.9, "The largest error's share in a priority; the mean has the rest.", minimum=0, maximum=1
    )
    importance_sampling_exponent: float = setting(
        0.6, "The importance weights' exponent at the start; 0 turns them off.", minimum=0, maximum=1
    )
    importance_sampling_anneal_updates: int = setting(
        0, "Gradient updates over which that exponent rises to 1; 0 keeps it fixed.", minimum=0, schedule="updates"
    )

    # Targets
    n_step: int = setting(5, "Environment steps in each return.", minimum=1, maximum=1_000)
    target_update_period: int = setting(50, "Gradient updates between target copies.", minimum=1)
    rescaling_epsilon: float = setting(1e-3, "The linear term of the value rescaling.", minimum=0)

    # Optimisation
    batch_size: int = 32
    num_sgd_steps_per_step: int = 4
    max_gradient_norm: float | None = 10.0

    # Exploration
    epsilon_start: float = setting(1.0, "The chance of a random action at the start.", minimum=0, maximum=1)
    epsilon_per_actor: bool = setting(
        True, "End each environment of each actor at its own epsilon, from base to base^(1 + alpha)."
    )
    epsilon_base: float = setting(
        0.4, "The largest epsilon under --epsilon-per-actor.", above=0, maximum=1, needs="epsilon_per_actor"
    )
    epsilon_alpha: float = setting(
        7.0, "The spread of the epsilons under --epsilon-per-actor.", minimum=0, needs="epsilon_per_actor"
    )
    epsilon_end: float = setting(
        0.05, "The chance of a random action after the decay.", minimum=0, maximum=1, unless="epsilon_per_actor"
    )
    epsilon_decay_steps: int = setting(
        10_000, "Environment steps, over all actors, of the decay.", minimum=0, schedule="steps"
    )
    evaluation_epsilon: float = setting(0.0, "The chance of a random action in evaluation.", minimum=0, maximum=1)

    # The default network
    hidden_sizes: tuple[int, ...] = (64,)
    lstm_size: int = setting(
        64,
        "Units of the default network's LSTM.",
        minimum=1,
        maximum=2**14,
        shapes_weights=True,
        default_networks_only=True,
    )
    dueling: bool = setting(
        True, "Split action values into a state value and advantages.", shapes_weights=True, default_networks_only=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sequence_period(self.sequence_period, self.trace_length, "trace_length")

    @property
    def sequence_length(self) -> int:
        """The time steps of a sequence: the burn-in, the trace, and the observation after them."""
        return self.burn_in_length + self.trace_length + 1

    @property
    def steps_between_sequences(self) -> int:
        """`sequence_period`, or without one half the trace."""
        return self.sequence_period or max(1, self.trace_length // 2)

    def steps_per_item(self) -> int:
        return self.steps_between_sequences
