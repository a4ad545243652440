"""CQL's settings."""

import dataclasses
from typing import Any

from acmekit.builders.config import NormalisingConfig
from acmekit.builders.dqn import DQNConfig
from acmekit.builders.offline import OfflineConfig
from acmekit.builders.sac import SACConfig
from acmekit.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQLConfig(OfflineConfig):
    """CQL's settings. With Discrete actions it builds on DQN, and with a Box on SAC."""

    batch_size: int = 128
    max_gradient_norm: float | None = 10.0
    conservative_weight: float | None = setting(
        None, "The weight α of the penalty on unseen actions' values. With none, 1, or 0.5 with a Box.", minimum=0
    )
    cloning_weight: float = setting(0.5, "With a Box, the policy's pull towards the recorded actions.", minimum=0)
    layer_norm: bool = setting(
        True, "Normalise the hidden layers of the default Q-networks.", shapes_weights=True, default_networks_only=True
    )
    target_update_period: int = setting(
        100, "With Discrete actions, gradient updates between target copies.", minimum=1
    )
    tau: float = setting(0.01, "With a Box, the online critics' share in each target update.", above=0, maximum=1)
    entropy_coefficient: float | None = setting(
        0.01, "With a Box, the policy's temperature. With none it is learned.", minimum=0
    )
    num_action_samples: int = setting(
        4,
        "With a Box, the penalty's uniform actions for each state, and as many of the policy.",
        minimum=1,
        maximum=100,
    )

    def _shared_settings(self) -> dict[str, Any]:
        """What DQN and SAC both take from these settings. The data set's transitions are of one step, and uniform."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(NormalisingConfig)}
        settings.update(self.resolved_defaults())
        settings.update(layer_norm=self.layer_norm, n_step=1, importance_sampling_exponent=0.0)
        return settings

    def for_dqn(self) -> DQNConfig:
        """The settings of the double Q-learning to which the penalty is added."""
        return DQNConfig(**self._shared_settings(), target_update_period=self.target_update_period)

    def for_sac(self) -> SACConfig:
        """The settings of the soft actor-critic to which the penalty is added."""
        return SACConfig(
            **self._shared_settings(), tau=self.tau, entropy_coefficient=self.entropy_coefficient, random_steps=0
        )
