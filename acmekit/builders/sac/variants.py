"""Four published descendants of SAC. Each is SAC with other defaults, so their settings can be mixed."""

import dataclasses
from typing import ClassVar, Literal

from acmekit.builders.base import read_presets
from acmekit.builders.sac.builder import SACBuilder
from acmekit.builders.sac.config import SACConfig

# DroQ takes SAC's presets without these, so that it makes 20 updates for each step on every task.
_TIED_TO_THE_UPDATE_RATE = ("batch_size", "samples_per_insert", "learning_rate_decay_updates")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TQCConfig(SACConfig):
    """SAC's settings, with TQC's defaults. It has two critics, for the paper's five, to suit a CPU."""

    critic_quantiles: int | None = 25


class TQCBuilder(SACBuilder):
    """TQC (Kuznetsov et al., 2020): SAC whose critics give quantiles, of which targets drop the highest."""

    config_class = TQCConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class DroQConfig(SACConfig):
    """SAC's settings, with DroQ's defaults."""

    layer_norm: bool = True
    critic_dropout: float = 0.01
    policy_critic: Literal["min", "mean"] = "mean"
    policy_update_period: int = 20
    num_sgd_steps_per_step: int = 20
    samples_per_insert: float | None = 20 * 128.0


class DroQBuilder(SACBuilder):
    """DroQ (Hiraoka et al., 2022): SAC whose critics have dropout, and 20 updates for each step."""

    config_class = DroQConfig
    presets: ClassVar = {
        pattern: {name: value for name, value in settings.items() if name not in _TIED_TO_THE_UPDATE_RATE}
        for pattern, settings in SACBuilder.presets.items()
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossQConfig(SACConfig):
    """SAC's settings, with CrossQ's defaults. Its critics are narrower than the paper's 2,048, to suit a CPU."""

    layer_kind: Literal["plain", "batch_renorm", "residual"] = "batch_renorm"
    target_critics: bool = False
    critic_width_factor: int = 2
    policy_update_period: int = 3
    adam_momentum_decay: float = 0.5


class CrossQBuilder(SACBuilder):
    """CrossQ (Bhatt et al., 2024): SAC with batch renormalisation, and without target networks."""

    config_class = CrossQConfig
    presets = read_presets("sac/crossq.yaml")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimBaConfig(SACConfig):
    """SAC's settings, with SimBa's defaults. Its networks are smaller than the paper's, to suit a CPU."""

    layer_kind: Literal["plain", "batch_renorm", "residual"] = "residual"
    hidden_sizes: tuple[int, ...] = (64,)
    critic_width_factor: int = 2
    learning_rate: float = 5e-4
    adamw_decay: float = 0.01
    initial_temperature: float = 0.01
    target_entropy_per_action: float = -0.5


class SimBaBuilder(SACBuilder):
    """SimBa (Lee et al., 2025): SAC with residual networks and weight decay."""

    config_class = SimBaConfig
    presets = read_presets("sac/simba.yaml")
