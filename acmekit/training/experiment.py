"""What to train: a builder, an environment and a number of steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

from acmekit import acme_compat, protocols, settings
from acmekit.errors import UsageError
from acmekit.settings import setting, spelled

_FUNCTIONS = ("environment_factory", "network_factory", "logger_factory", "eval_environment_factory", "on_evaluation")
_UPDATES = 10_000


@dataclasses.dataclass(frozen=True)
class Experiment(settings.Settings):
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
    updates: int | None = setting(
        None, f"For an offline agent, gradient updates, in place of steps. With none, {_UPDATES:,}.", minimum=1
    )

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
        self._require_own_unit()

    def _require_own_unit(self) -> None:
        name, steps, updates = type(self.builder).__name__, spelled("max_num_actor_steps"), spelled("updates")
        if self.is_offline and self.max_num_actor_steps != Experiment.max_num_actor_steps:
            raise UsageError(
                f"{name} is offline, so it takes no environment steps.\nGive {updates} in place of {steps}."
            )
        if self.updates and not self.is_offline:
            raise UsageError(f"{updates} is for offline agents, and {name} is not one.\nGive {steps} in its place.")

    @property
    def is_offline(self) -> bool:
        """Whether the agent learns from fixed data, so that the run is counted in updates and not in steps."""
        return acme_compat.is_offline(self.builder)

    @property
    def budget(self) -> int:
        """The length of the run: its environment steps or, if it is offline, its updates."""
        return (self.updates or _UPDATES) if self.is_offline else self.max_num_actor_steps
