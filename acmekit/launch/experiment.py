"""What to train, how to run it, and what came of it."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from acmekit import settings
from acmekit.envs import EnvironmentBatch, Spaces, make_batch
from acmekit.errors import UsageError
from acmekit.replay.backend import has_reverb, why_no_reverb
from acmekit.runs import RunDirectory
from acmekit.settings import Settings, setting

MAX_ENVS = 4096
_FUNCTIONS = ("environment_factory", "network_factory", "logger_factory", "eval_environment_factory", "on_evaluation")


@dataclasses.dataclass(frozen=True)
class Experiment:
    builder: Any
    environment_factory: Callable[..., Any]
    """`(seed)`, returning a Gymnasium, dm_env or PettingZoo parallel environment."""
    max_num_actor_steps: int = setting(100_000, "Environment steps, over all actors and environments.", minimum=1)
    seed: int = setting(0, "Seeds the weights, the exploration and the environments.", minimum=0)
    network_factory: Callable[..., Any] | None = None
    """`(environment_spec)`, in place of the builder's `make_networks`."""
    logger_factory: Callable[..., Any] | None = None
    """`(label, steps_key=None, instance=None)`, returning an Acme logger that is given every metric too."""
    eval_environment_factory: Callable[..., Any] | None = None
    on_evaluation: Callable[[dict[str, Any]], Any] | None = None
    """Given each evaluation's row, in the learner's process. A true result finishes the run early."""

    def __post_init__(self) -> None:
        for name, field in settings.describe(Experiment).items():
            object.__setattr__(self, name, field.parse(getattr(self, name)))
        if isinstance(self.builder, type) or not hasattr(self.builder, "make_replay_tables"):
            raise UsageError(f"builder must be an instance, such as DQNBuilder(), but it is {self.builder!r:.80}.")
        for name in _FUNCTIONS:
            factory = getattr(self, name)
            if not callable(factory) and (factory is not None or name == "environment_factory"):
                raise UsageError(f"{name} must be a function, but it is {factory!r:.80}.")


def make_environments(experiment: Experiment, seeds: list[int], evaluation: bool = False) -> EnvironmentBatch:
    factory = (experiment.eval_environment_factory if evaluation else None) or experiment.environment_factory
    return make_batch(factory, seeds, getattr(experiment.builder, "uses_state", False))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """The keyword arguments of `run`, which are flags on the command line."""

    launcher: Literal["single", "processes", "launchpad", "ray", "manual"] = setting(
        "single", "Where the nodes run. With manual, this process is the learner, beside `serve` and `act`."
    )
    num_actors: int = setting(1, "Actor processes, under a launcher other than single.", minimum=1, maximum=10_000)
    num_envs: int | None = setting(
        None, "Environments that each actor steps together. With none, the agent chooses.", minimum=1, maximum=MAX_ENVS
    )
    replay: Literal["reverb", "memory"] = setting(
        "reverb" if has_reverb() else "memory", "The replay engine. With memory, one process is faster and repeatable."
    )
    pack_replay: bool = setting(False, "Store each item as one column: faster, but plain Reverb clients cannot use it.")
    eval_every: int = setting(10_000, "Environment steps between evaluations; 0 leaves only the final one.", minimum=0)
    eval_episodes: int = setting(10, "Episodes in each evaluation; 0 turns evaluation off.", minimum=0)
    eval_max_steps: int = setting(10_000, "Steps after which an evaluation episode is cut off.", minimum=1)
    stop_at_return: float | None = setting(None, "Finish as soon as an evaluation's mean return reaches this.")
    checkpoint_minutes: float = setting(5.0, "Minutes between checkpoints.", above=0)
    save_replay: bool = setting(False, "Save the replay tables with each checkpoint.")
    max_hours: float | None = setting(None, "Save and stop after this long. Resuming starts the count again.", above=0)
    init_from: str | None = setting(None, "A run whose latest weights this one starts from.")
    listen_all: bool = setting(False, "Open replay to other hosts. Reverb has no authentication.")
    lockstep: bool = setting(False, "Each actor reads every version of the weights exactly once.")
    max_restarts: int = setting(3, "Restarts of one actor within five minutes, after which the run fails.", minimum=0)
    ray_address: str | None = setting(None, "The Ray cluster to join. With none, a local one is started.")
    address: str | None = setting(None, "HOST:PORT of replay, for nodes started by hand.")
    connect_seconds: float | None = setting(
        None, "How long to wait for replay. With none, 30 s at --address, or 600 s through a run directory.", above=0
    )
    stall_seconds: float = setting(60.0, "Seconds without progress before a report of what is waiting.", above=0)
    progress: bool = setting(True, "Show progress and notices. Warnings are always shown.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not has_reverb() and (self.launcher != "single" or self.replay == "reverb"):
            what = "--replay reverb" if self.launcher == "single" else f"the {self.launcher} launcher"
            raise UsageError(
                f"{what} needs a replay server, but {why_no_reverb()}.\n"
                "Install acmekit on one of those, or train in one process with --replay memory."
            )
        if self.replay == "memory" and self.launcher != "single":
            raise UsageError(
                f"the memory engine serves one process, but the launcher is {self.launcher}.\nUse --replay reverb."
            )
        if self.launcher == "single" and self.num_actors > 1:
            raise UsageError(
                f"the single launcher has one actor, but num_actors is {self.num_actors}.\n"
                "Add --launcher processes, or use --num-envs for several environments in one process."
            )
        if self.stop_at_return is not None and not (self.eval_every and self.eval_episodes):
            raise UsageError("stop_at_return needs evaluations.\nRaise --eval-every and --eval-episodes above 0.")
        if self.ray_address and self.launcher != "ray":
            raise UsageError("ray_address is only for the Ray launcher.\nAdd --launcher ray.")
        if self.address and self.launcher != "manual":
            raise UsageError("address is only for `acmekit learn` and `acmekit act`.\nLeave --address out.")
        if self.address and not ((match := re.fullmatch(r"\S+:(\d+)", self.address)) and 0 < int(match[1]) < 2**16):
            raise UsageError(f"address must be HOST:PORT, but it is {self.address!r:.80}.\nChange --address.")


@dataclasses.dataclass(frozen=True)
class Job:
    """An experiment that has passed its checks, with all that a node needs to run its part."""

    experiment: Experiment
    options: RunOptions
    spaces: Spaces
    directory: RunDirectory

    @property
    def num_envs(self) -> int:
        return self.options.num_envs or getattr(self.experiment.builder, "default_num_envs", 1)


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
    tables: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    error: str | None = None
    out: str = ""
    stopped_early: bool = False
    """Whether `stop_at_return` or `on_evaluation` finished the run before its last step."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "RunResult":
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
