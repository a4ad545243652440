"""The one learner, which trains any named parts on any losses, and the pieces that agents' losses share."""

from acmekit.learners.learner import Learner
from acmekit.learners.minibatches import Minibatcher, Minibatches, shuffled_epochs
from acmekit.learners.update import Loss, Losses, Part, adam
from acmekit.learners.wrapper import LearnerWrapper
from acmekit.rewards import RewardNormaliser
from acmekit.types import Batch, LossOutput, Parameters

__all__ = [
    "Batch",
    "Learner",
    "LearnerWrapper",
    "Loss",
    "LossOutput",
    "Losses",
    "Minibatcher",
    "Minibatches",
    "Parameters",
    "Part",
    "RewardNormaliser",
    "adam",
    "shuffled_epochs",
]
