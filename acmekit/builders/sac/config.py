"""SAC's settings."""

import dataclasses

from acmekit.builders.config import ReplayConfig
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(ReplayConfig):
    """SAC's settings. An item is an n-step transition."""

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
