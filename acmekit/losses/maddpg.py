"""The public path of MADDPG's loss terms."""

from acmekit.builders.maddpg.loss import gumbel_softmax, with_own_action

__all__ = ["gumbel_softmax", "with_own_action"]
