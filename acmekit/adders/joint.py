"""N-step transitions of several agents at once."""

import numpy as np

from acmekit.adders.n_step import NStepAdder
from acmekit.specs import LEAVING
from acmekit.types import BatchStep


class JointNStepAdder(NStepAdder):
    """An n-step adder whose items hold every agent over the same steps, with a reward and a discount for each."""

    def _boundaries(self, step: BatchStep) -> np.ndarray:
        # An agent that a time limit removes must bootstrap from this observation, which is its last.
        return step.last | (step.observation["presence"] == LEAVING).any(-1)
