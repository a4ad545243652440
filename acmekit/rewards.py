"""Moving to `acmekit.normalisers.rewards`."""

from acmekit.normalisers.rewards import RewardNormaliser, in_own_units, step_reward, unit_of
from acmekit.types import REWARD_STATISTICS

__all__: list[str] = []
_MOVED = (REWARD_STATISTICS, RewardNormaliser, in_own_units, step_reward, unit_of)
