"""summary.json, which says how a run ended, and the result that Python is given."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from acmekit.runs import files
from acmekit.runs.columns import Columns, metrics_files, parse_columns
from acmekit.runs.config import RunConfig
from acmekit.runs.directory import RunDirectory
from acmekit.types import Counts

_SHOWN_CHECKPOINTS = 10


class _RunFiles:
    """What a result has read of its run's metrics and checkpoints. The tables are parsed when they are asked for."""

    def __init__(self, out: str) -> None:
        directory = RunDirectory(out)
        self.contents = dict(metrics_files(directory.path))
        self.checkpoints = list(directory.checkpoints.counts().values())

    @functools.cached_property
    def tables(self) -> dict[str, Columns]:
        """Each table, by its name."""
        return {name: parse_columns(content) for name, content in self.contents.items()}


class _HoldsFiles:
    """Keeps a `_RunFiles` in a slot, so that `vars(result)` has only the fields of summary.json."""

    __slots__ = ("_held",)
    _held: _RunFiles

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": getattr(self, "_held", None)}

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunResult(_HoldsFiles, Mapping[str, Any]):
    """The fields of summary.json, as attributes or by key, and the run's `metrics` and `checkpoints`.

    It may stand wherever the run's directory does, as in `load_policy(result)`.
    """

    status: str
    """`finished`, `stopped` or `failed`. From `load_result`, also `unfinished`."""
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
    """Whether `stop_at_return`, `on_evaluation` or a callback finished the run before its last step."""
    on_policy: dict[str, int] | None = None
    """In an on-policy run, the last launch's `rollouts`, their `fresh_items`, and the late `dropped_items`."""
    eval_return_sampled: float | None = None
    """For an agent with a stochastic policy, the mean return of the final weights with sampled actions."""
    eval_episodes_cut_off: int = 0
    """How many of the episodes behind the two returns were ended by `eval_max_steps`."""

    @classmethod
    def of(cls, values: Mapping[str, object]) -> "RunResult":
        """The result with these values. Keys that are not its fields are ignored."""
        return files.from_json(cls, values)

    def counts(self) -> Counts:
        """The steps and the updates."""
        return Counts(self.actor_steps, self.learner_steps)

    @property
    def metrics(self) -> dict[str, Columns]:
        """Each logged table, such as "episodes", as an array for each column. A missing value is NaN."""
        return self._files().tables

    @property
    def checkpoints(self) -> list[int]:
        """The step of each kept checkpoint or, in an offline run, its updates."""
        return sorted({counts.position(self._is_offline) for counts in self._files().checkpoints})

    def _files(self) -> _RunFiles:
        if getattr(self, "_held", None) is None:
            object.__setattr__(self, "_held", _RunFiles(self.out))
        return self._held

    @property
    def _is_offline(self) -> bool:
        return self.learner_steps > 0 and not self.actor_steps

    def __fspath__(self) -> str:
        return self.out

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        lines = [how_it_ended(self, self._is_offline)]
        if self.error:
            lines.append(f"error: {self.error}")
        lines += evaluation_lines(self)
        if tables := self._files().contents:
            lines.append(f"metrics: {', '.join(tables)}")
        if self.checkpoints:
            steps = [f"{step:,}" for step in self.checkpoints]
            shown = steps if len(steps) <= _SHOWN_CHECKPOINTS else [*steps[:2], "…", steps[-1]]
            lines.append(f"checkpoints: {'; '.join(shown)}")
        return "\n".join([*lines, f"run: {self.out}"])


def how_it_ended(result: RunResult, is_offline: bool) -> str:
    """The status, the counts and the time, as one line."""
    if is_offline:
        return f"{result.status} at {result.learner_steps:,} updates, after {result.train_seconds:,.0f} s"
    return (
        f"{result.status} at {result.actor_steps:,} steps and {result.learner_steps:,} updates, "
        f"after {result.train_seconds:,.0f} s ({result.steps_per_second:,.0f} steps/s)"
    )


def evaluation_lines(result: RunResult) -> list[str]:
    """What the last evaluation gave, if there was one."""
    lines = []
    if result.eval_return is not None:
        lines.append(f"evaluation return: {result.eval_return:,.2f}")
    if result.eval_return_sampled is not None:
        lines.append(f"with sampled actions: {result.eval_return_sampled:,.2f}")
    if result.eval_episodes_cut_off:
        lines.append(f"evaluation episodes cut off by --eval-max-steps: {result.eval_episodes_cut_off:,}")
    return lines


def read_files_now(result: RunResult) -> RunResult:
    """The result, once it has read all that it needs. It then stays true when the run is overwritten or deleted."""
    result._files()
    return result


def load_result(out: str | os.PathLike[str]) -> RunResult:
    """The result of the run in a directory. One that is still going, or was killed, has the status `unfinished`."""
    directory = RunDirectory(out)
    options = RunConfig.read(directory).options
    so_far = {"status": "unfinished", "launcher": options.launcher, "replay": options.replay, "out": str(directory)}
    return read_files_now(read_summary(directory) or RunResult.of(directory.read("status") | so_far))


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
