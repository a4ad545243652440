"""What to train: a builder, an environment and a number of steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from acmekit import acme_compat, protocols, settings, specs
from acmekit.builders import registry
from acmekit.envs import EnvironmentBatch, Spaces, make_batch
from acmekit.errors import UsageError
from acmekit.settings import setting
from acmekit.training import seeds

_FUNCTIONS = ("environment_factory", "network_factory", "logger_factory", "eval_environment_factory", "on_evaluation")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What `run` trains. It says nothing of processes, so the same one runs under every launcher."""

    builder: protocols.Builder
    environment_factory: Callable[..., object]
    """`(seed)`, returning a Gymnasium, dm_env or PettingZoo parallel environment."""
    max_num_actor_steps: int = setting(100_000, "Environment steps, over all actors and environments.", minimum=1)
    seed: int = setting(0, "Seeds the weights, the exploration and the environments.", minimum=0)
    network_factory: Callable[..., object] | None = None
    """`(environment_spec)`, in place of the builder's `make_networks`."""
    logger_factory: Callable[..., protocols.Logger] | None = None
    """`(label, steps_key=None, instance=None)`, returning an Acme logger that is given every metric too."""
    eval_environment_factory: Callable[..., object] | None = None
    """Builds the environments in which the policy is evaluated, where they differ from those of training."""
    on_evaluation: Callable[[dict[str, Any]], object] | None = None
    """Given each evaluation's row, in the learner's process. A true result finishes the run early."""

    def __post_init__(self) -> None:
        for name, field in settings.describe(Experiment).items():
            object.__setattr__(self, name, field.parse(getattr(self, name)))
        if not acme_compat.is_builder(self.builder):
            raise UsageError(f"builder must be an instance, such as DQNBuilder(), but it is {self.builder!r:.80}.")
        for name in _FUNCTIONS:
            function = getattr(self, name)
            is_left_out = function is None and name != "environment_factory"
            if not (callable(function) or is_left_out):
                raise UsageError(f"{name} must be a function, but it is {function!r:.80}.")


def make_environments(experiment: Experiment, own_seeds: Sequence[int], evaluation: bool = False) -> EnvironmentBatch:
    """One of the experiment's environments for each seed."""
    factory = experiment.environment_factory
    if evaluation and experiment.eval_environment_factory:
        factory = experiment.eval_environment_factory
    return make_batch(factory, own_seeds, acme_compat.uses_state(experiment.builder))


def probe_spaces(experiment: Experiment) -> Spaces:
    """Builds one environment to learn its spaces, and refuses it unless the builder can learn it."""
    seed, evaluation_seed = seeds.derive(experiment.seed, seeds.PROBE, count=2)
    with contextlib.closing(make_environments(experiment, [seed])) as probe:
        spec = probe.spaces.environment_spec()
        registry.check_fit(experiment.builder, spec)
    if experiment.eval_environment_factory:
        with contextlib.closing(make_environments(experiment, [evaluation_seed], evaluation=True)) as other:
            specs.require_same(other.spaces.environment_spec(), spec, "the evaluation environment")
    return probe.spaces
