"""status.json: how far a run is and what it is doing, written twice a second by the learner's process."""

import dataclasses
from typing import Any

from acmekit.runs import files
from acmekit.runs.directory import RunDirectory
from acmekit.types import Counts

# The phases between which the learner's process divides its time, as the file names them.
STARTING = "starting"
ACTING = "stepping its environments"
LEARNING = "learning"
WAITING = "waiting for samples"
EVALUATING = "evaluating"
SAVING = "saving"


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a checkpoint records besides arrays. A new run starts from the defaults."""

    actor_steps: int = 0
    learner_steps: int = 0
    train_seconds: float = 0.0
    eval_return: float | None = None
    counter: dict[str, float] = dataclasses.field(default_factory=dict)
    """The totals of the Acme counter that the learner was given."""
    max_priorities: dict[str, float] = dataclasses.field(default_factory=dict)
    """The highest priority that each table was given."""
    normalisers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The running statistics of the environment's normalising wrappers."""

    def counts(self) -> Counts:
        """The steps and the updates."""
        return Counts(self.actor_steps, self.learner_steps)


@dataclasses.dataclass(frozen=True)
class ActorStatus:
    """One actor process, as the learner last heard of it."""

    state: str
    steps_per_second: float
    waiting_share: float


@dataclasses.dataclass(frozen=True)
class Status:
    """The content of status.json."""

    actor_steps: int = 0
    learner_steps: int = 0
    train_seconds: float = 0.0
    eval_return: float | None = None
    eval_return_sampled: float | None = None
    eval_episodes_cut_off: int = 0
    steps_per_second: float = 0.0
    episode_return: float | None = None
    """The mean return of the latest training episodes."""
    time: float | None = None
    """When it was written, in seconds since the epoch."""
    tables: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    """Each table's inserts, samples and size."""
    limiters: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """Each table's sizes and ratio, and the seconds for which its limiter has held calls back."""
    finished: bool = False
    stopped_early: bool = False
    doing: str = STARTING
    seconds_spent: dict[str, float] = dataclasses.field(default_factory=dict)
    """The time in each phase, since this launch began."""
    recent_steps_per_second: float = 0.0
    recent_updates_per_second: float = 0.0
    actors: dict[str, ActorStatus] = dataclasses.field(default_factory=dict)
    on_policy: dict[str, int] | None = None
    """In an on-policy run, this launch's `rollouts`, their `fresh_items`, and the `dropped_items` that came late."""

    @classmethod
    def read(cls, directory: RunDirectory) -> "Status | None":
        """The status of the run in a directory, or None while it has written none."""
        content = directory.read("status")
        if not content:
            return None
        actors = {name: files.from_json(ActorStatus, actor) for name, actor in content.get("actors", {}).items()}
        return files.from_json(cls, content | {"actors": actors})

    def write(self, directory: RunDirectory) -> None:
        """Replaces the directory's status.json."""
        directory.write("status", dataclasses.asdict(self), durable=False)
