"""SAC with prioritised replay: acmekit train experiments/prioritised_sac.py:PrioritisedSAC Pendulum-v1

SAC's critic loss already returns priorities and applies importance weights, so only the sampler changes.
"""

import dataclasses
from typing import Any

from acmekit import replay
from acmekit.adders import NStepAdder
from acmekit.builders import SACBuilder, SACConfig, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrioritisedSACConfig(SACConfig):
    priority_exponent: float = setting(0.6, "Items are drawn by priority to this power.", minimum=0, maximum=4)


class PrioritisedSAC(SACBuilder):
    config_class = PrioritisedSACConfig

    def make_replay_tables(self, environment_spec: Any, policy: Any = None) -> list["replay.Table"]:
        return [
            replay.Table(
                name=self.config.replay_table_name,
                sampler=replay.selectors.Prioritized(self.config.priority_exponent),
                remover=replay.selectors.Fifo(),
                max_size=self.config.max_replay_size,
                rate_limiter=replay.ratio_limiter(self.config),
                signature=NStepAdder.signature(environment_spec, self.extras_spec(environment_spec, policy)),
            )
        ]
