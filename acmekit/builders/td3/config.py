"""TD3's settings."""

import dataclasses

from acmekit.builders.actor_critic import ActorCriticConfig
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Config(ActorCriticConfig):
    """TD3's settings. Each noise is measured on actions whose bounds are ±1."""

    n_step: int = 3
    policy_update_period: int = 2
    tau: float = setting(0.005, "The online weights' share in each target update.", above=0, maximum=1)
    exploration_noise: float = setting(0.1, "The deviation of the noise on actions in training.", minimum=0)
    target_noise: float = setting(0.2, "The deviation of the noise on the target policy's actions.", minimum=0)
    target_noise_clip: float = setting(0.5, "That noise is clipped to this.", above=0, needs="target_noise")
    layer_norm: bool = setting(
        False, "Normalise the default critics' hidden layers.", shapes_weights=True, default_networks_only=True
    )
