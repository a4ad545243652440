"""`Progress`, the one record of how far a run is. The learner's process writes it to status.json twice a second."""

import dataclasses
from typing import Any

from acmekit.runs.checkpoints import Checkpoint
from acmekit.runs.directory import RunDirectory
from acmekit.system import files
from acmekit.types import ActingTime, Counts

# The phases between which the learner's process divides its time, as the file names them.
STARTING = "starting"
ACTING = "stepping its environments"
LEARNING = "learning"
TRAINING = "acting and learning, compiled"
WAITING = "waiting for samples"
EVALUATING = "evaluating"
SAVING = "saving"

_CHECKPOINTED = ("actor_steps", "learner_steps", "train_seconds", "eval_return")


@dataclasses.dataclass(frozen=True)
class ActorStatus:
    """One actor process, as the learner last heard of it."""

    state: str
    steps_per_second: float
    waiting_share: float
    acting: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of its `ActingTime`."""


@dataclasses.dataclass
class Progress:
    """How far a run is, and what it is doing. A new run starts from the defaults.

    status.json has all of it. Checkpoints and summary.json each keep a few of its fields, under the same names.
    """

    actor_steps: int = 0
    learner_steps: int = 0
    train_seconds: float = 0.0
    """Over all launches, without the final evaluation."""
    eval_return: float | None = None
    eval_return_sampled: float | None = None
    eval_episodes_cut_off: int = 0
    eval_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    """The latest evaluation's whole row."""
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
    """Whether an evaluation or a callback has ended training before its last step."""
    accelerator: str | None = None
    """The kind of device on which the learner computes, unless that is the CPU."""
    doing: str = STARTING
    seconds_spent: dict[str, float] = dataclasses.field(default_factory=dict)
    """The time in each phase, since this launch began."""
    recent_steps_per_second: float = 0.0
    recent_updates_per_second: float = 0.0
    acting: ActingTime = dataclasses.field(default_factory=ActingTime)
    """That of the actor in this process, since this launch began."""
    actors: dict[str, ActorStatus] = dataclasses.field(default_factory=dict)
    on_policy: dict[str, int] | None = None
    """In an on-policy run, this launch's `rollouts`, their `fresh_items`, and the `dropped_items` that came late."""

    def counts(self) -> Counts:
        """The steps and the updates."""
        return Counts(self.actor_steps, self.learner_steps)

    def for_checkpoint(self) -> dict[str, Any]:
        """The fields that a resumed run continues from."""
        return {name: getattr(self, name) for name in _CHECKPOINTED}

    @classmethod
    def at(cls, checkpoint: Checkpoint | None) -> "Progress":
        """How far a run was at a checkpoint. Without one, it is at its start."""
        return files.from_json(cls, checkpoint.progress) if checkpoint else cls()

    @classmethod
    def read(cls, directory: RunDirectory) -> "Progress | None":
        """The directory's status.json, or None while the run has written none."""
        content = directory.read("status")
        if not content:
            return None
        actors = {name: files.from_json(ActorStatus, actor) for name, actor in content.get("actors", {}).items()}
        acting = files.from_json(ActingTime, content.get("acting", {}))
        return files.from_json(cls, content | {"actors": actors, "acting": acting})

    def write(self, directory: RunDirectory) -> None:
        """Replaces the directory's status.json."""
        directory.write("status", dataclasses.asdict(self), durable=False)
