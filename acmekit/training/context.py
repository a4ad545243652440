"""All that a node needs to know in order to do its part of a run."""

import dataclasses

from acmekit import acme_compat
from acmekit.envs import Spaces
from acmekit.runs import RunDirectory
from acmekit.runs.options import RunOptions
from acmekit.training.environments import Prebuilt
from acmekit.training.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class RunContext:
    """An experiment that has passed its checks, with its options, its environment's spaces and its directory."""

    experiment: Experiment
    options: RunOptions
    spaces: Spaces
    directory: RunDirectory
    prebuilt: Prebuilt = dataclasses.field(default_factory=Prebuilt, compare=False)
    """Environments that this process has already built. A context that travels to other processes has none."""

    @property
    def num_envs(self) -> int:
        """The environments that each actor steps together."""
        return num_envs_of(self.experiment, self.options)


def num_envs_of(experiment: Experiment, options: RunOptions) -> int:
    """The environments that each actor steps together. An environment that must be shared cannot have copies."""
    default = 1 if options.share_environment else acme_compat.default_num_envs_of(experiment.builder)
    return options.num_envs or default
