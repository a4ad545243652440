"""What makes two runs the same.

Resuming, sweeping, reporting and joining by hand all compare `Identity` values. They differ only in the aspects that
they allow to change.
"""

import dataclasses
import enum
from pathlib import Path
from typing import NamedTuple

from acmekit.runs.config import RunConfig
from acmekit.runs.summary import RunResult

# The other options change what is kept or shown, not what is learned.
_LAUNCH_OPTIONS = ("launcher", "replay", "num_actors", "num_envs", "lockstep", "init_from")


class Aspect(enum.Enum):
    """A way in which two runs can differ."""

    AGENT = enum.auto()
    ENVIRONMENT = enum.auto()
    SPECS = enum.auto()
    SETTINGS = enum.auto()
    """The builder's settings and the environment's arguments."""
    SEED = enum.auto()
    LAUNCH = enum.auto()
    BUDGET = enum.auto()
    """When the run ends."""


class Difference(NamedTuple):
    """One value that is not the same in two runs."""

    name: str
    old: object
    new: object

    @property
    def is_moved_file(self) -> bool:
        """Whether both values name the same thing in a file of the same name, as `a/env.py:f` and `b/env.py:f` do."""
        old, new = str(self.old), str(self.new)
        return ".py:" in old and Path(old).name == Path(new).name


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run's config says about what it learns, as values that JSON can hold."""

    agent: str
    environment: str | None
    """The environment's name, or None where a function builds it."""
    environment_function: str | None
    environment_arguments: dict[str, object]
    networks: str | None
    """The user's own network factory, if there is one."""
    specs: dict[str, str]
    settings: dict[str, object]
    seed: int
    launch: dict[str, object]
    steps: int
    stop_at_return: float | None

    @classmethod
    def of(cls, config: RunConfig) -> "Identity":
        """The identity of the run with this config."""
        return cls(
            agent=config.builder.name,
            environment=config.environment.name,
            environment_function=config.environment.reference,
            environment_arguments=config.environment.arguments,
            networks=(config.networks.reference or "a script's") if config.networks else None,
            specs=config.specs,
            settings=config.builder.config,
            seed=config.seed,
            launch={name: getattr(config.options, name) for name in _LAUNCH_OPTIONS},
            steps=config.steps,
            stop_at_return=config.options.stop_at_return,
        )

    def differences(self, new: "Identity", *aspects: Aspect) -> list[Difference]:
        """The values that `new` changes in these aspects. One that only one of the two records is no difference."""
        found = []
        for aspect in aspects:
            old_values = self._values(aspect)
            for name, value in new._values(aspect).items():
                if name in old_values and old_values[name] != value:
                    found.append(Difference(name, old_values[name], value))
        return found

    def _values(self, aspect: Aspect) -> dict[str, object]:
        by_aspect: dict[Aspect, dict[str, object]] = {
            Aspect.AGENT: {"agent": self.agent},
            Aspect.ENVIRONMENT: {"environment": self.environment} if self.environment else {},
            Aspect.SPECS: {"specs": self.specs},
            Aspect.SETTINGS: self.settings | {"env_arg": self.environment_arguments},
            Aspect.SEED: {"seed": self.seed},
            Aspect.LAUNCH: self.launch,
            Aspect.BUDGET: {"steps": self.steps, "stop_at_return": self.stop_at_return},
        }
        return by_aspect[aspect]

    def without_seed(self) -> dict[str, object]:
        """The values that all seeds of one experiment share, under the names that a report shows."""
        return {
            "environment": self.environment or self.environment_function or "a script's environment",
            "agent": self.agent.removesuffix("Builder"),
            **{f"env_arg {name}": value for name, value in self.environment_arguments.items()},
            "networks": self.networks,
            "steps": self.steps,
            **self.settings,
            **self.launch,
            "stop_at_return": self.stop_at_return,
        }


def has_work_left(saved: Identity, summary: RunResult | None, wanted: Identity) -> bool:
    """Whether a run that ended with this summary must go on, to become the run that is wanted."""
    if summary is None:
        return True
    if summary.status == "finished" and summary.actor_steps >= wanted.steps:
        return False
    return not summary.stopped_early or bool(saved.differences(wanted, Aspect.BUDGET))
