"""All that a node needs to know in order to do its part of a run."""

import dataclasses

from acmekit import acme_compat
from acmekit.envs import Spaces
from acmekit.runs import RunDirectory
from acmekit.runs.options import RunOptions
from acmekit.training.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class RunContext:
    """An experiment that has passed its checks, with its options, its environment's spaces and its directory."""

    experiment: Experiment
    options: RunOptions
    spaces: Spaces
    directory: RunDirectory

    @property
    def num_envs(self) -> int:
        """The environments that each actor steps together."""
        return self.options.num_envs or acme_compat.default_num_envs_of(self.experiment.builder)
