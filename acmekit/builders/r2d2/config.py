"""R2D2's settings."""

import dataclasses
from typing import ClassVar

from acmekit.builders.config import QLearningConfig
from acmekit.builders.demonstrations import DemonstrationsConfig
from acmekit.builders.sequences import MAX_SEQUENCE_LENGTH, OverlappingSequences, require_period
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class R2D2Config(DemonstrationsConfig, QLearningConfig, OverlappingSequences):
    """R2D2's settings. An item is a sequence, so sizes and the ratio count sequences."""

    item_settings: ClassVar = ("burn_in_length", "trace_length")
    """The settings that are built into stored items."""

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
    lstm_size: int = setting(
        64,
        "Units of the default network's LSTM.",
        minimum=1,
        maximum=2**14,
        shapes_weights=True,
        default_networks_only=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_period(self.sequence_period, self.trace_length, "trace_length")

    def steps_per_item(self) -> int:
        """The environment steps from one item to the next."""
        return self.steps_between_sequences
