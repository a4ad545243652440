"""summary.json: how a run ended."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from acmekit.runs import files
from acmekit.runs.directory import RunDirectory
from acmekit.types import Counts


@dataclasses.dataclass(frozen=True, eq=False)
class RunResult(Mapping[str, Any]):
    """The fields of summary.json, as attributes or by key."""

    status: str
    """`finished`, `stopped` or `failed`."""
    launcher: str
    replay: str
    actor_steps: int = 0
    learner_steps: int = 0
    train_seconds: float = 0.0
    steps_per_second: float = 0.0
    eval_return: float | None = None
    tables: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    error: str | None = None
    out: str = ""
    stopped_early: bool = False
    """Whether `stop_at_return` or `on_evaluation` finished the run before its last step."""
    on_policy: dict[str, int] | None = None
    """In an on-policy run, the last launch's `rollouts`, their `fresh_items`, and the late `dropped_items`."""

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "RunResult":
        """The result with these values. Keys that are not its fields are ignored."""
        return files.from_json(cls, values)

    def counts(self) -> Counts:
        """The steps and the updates."""
        return Counts(self.actor_steps, self.learner_steps)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def read_summary(directory: RunDirectory) -> RunResult | None:
    """How the latest launch in a directory ended. None while it goes on, and after it was killed."""
    content = directory.read("summary")
    if not content.keys() >= {"status", "launcher", "replay"}:
        return None
    return RunResult.of(content | {"out": str(directory)})


def is_finished(directory: RunDirectory) -> bool:
    """Whether the latest launch in a directory did all that it was asked to."""
    summary = read_summary(directory)
    return summary is not None and summary.status == "finished"
