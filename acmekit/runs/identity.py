"""What makes two runs the same.

Resuming, sweeping, reporting and joining by hand all compare `Identity` values. They differ only in the aspects that
they allow to change.
"""

import ast
import dataclasses
import enum
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from acmekit import privacy
from acmekit.runs.code.fingerprint import are_comparable
from acmekit.runs.config import FactoryRecord, RunConfig
from acmekit.runs.summary import RunResult

# The other options change what is kept or shown, not what is learned.
_LAUNCH_OPTIONS = ("launcher", "replay", "num_actors", "num_envs", "lockstep", "init_from")
_VERSION = re.compile(r"-v\d+$")


class Aspect(enum.Enum):
    """A way in which two runs can differ."""

    AGENT = enum.auto()
    ENVIRONMENT = enum.auto()
    CODE = enum.auto()
    """What the user's own builder, environments and networks do."""
    SPECS = enum.auto()
    SETTINGS = enum.auto()
    """The builder's settings and data set, and the environment's arguments and wrappers."""
    SEED = enum.auto()
    LAUNCH = enum.auto()
    BUDGET = enum.auto()
    """When the run ends."""


class Difference(NamedTuple):
    """One value that is not the same in two runs."""

    name: str
    old: object
    new: object


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a run's config says about what it learns, as values that JSON can hold. Text arguments are only tags."""

    agent: str
    """The name of the builder's class."""
    label: str
    """What reports call the agent."""
    environment: str | None
    """The environment's name, without folders, or None where a function builds it."""
    environment_function: str | None
    """The Gymnasium id that this function names, or else the function's own name."""
    environment_arguments: dict[str, object]
    eval_environment: str | None
    """The environment of the evaluations, with its arguments, if it is another."""
    eval_max_steps: int
    networks: str | None
    """The user's own network factory, if there is one."""
    fingerprints: dict[str, str | None]
    """The hash of the user's code in each role of `RunConfig.code`."""
    file_hashes: dict[str, str | None]
    """The hash of that code's file, which stands in where fingerprints are missing or cannot be compared."""
    spaces: str
    """A hash of the spaces, bounds and all."""
    specs: dict[str, str]
    settings: dict[str, object]
    seed: int
    launch: dict[str, object]
    overlap: bool
    """It keeps runs apart in a report, but is no reason to refuse to carry one on."""
    steps: int
    stop_at_return: float | None
    changes: list[str]
    """What resuming has changed of all this, in words."""
    offline: bool = False
    """Whether `steps` counts updates."""
    wrappers: list[str] = dataclasses.field(default_factory=list)
    """The name and the arguments of each, innermost first."""
    dataset_sha256: str | None = None

    @classmethod
    def of(cls, config: RunConfig) -> "Identity":
        """The identity of the run with this config."""
        environment, code = config.environment, config.code()
        changes = [each for each in config.changes if not each.name.endswith(".py")]
        return cls(
            agent=config.builder.name,
            label=config.builder.label,
            environment=short_name(environment.name) if environment.name else None,
            environment_function=environment.id or (environment.reference and short_name(environment.reference)),
            environment_arguments=privacy.shareable_arguments(environment.arguments),
            eval_environment=_in_words(config.eval_environment),
            eval_max_steps=config.options.eval_max_steps,
            networks=_in_words(config.networks),
            fingerprints={role: record.fingerprint for role, record in code.items()},
            file_hashes={role: record.source["sha256"] if record.source else None for role, record in code.items()},
            spaces=hashlib.sha256(json.dumps(config.spaces, sort_keys=True).encode()).hexdigest()[:8],
            specs=config.specs,
            settings=config.builder.config,
            seed=config.seed,
            launch={name: getattr(config.options, name) for name in _LAUNCH_OPTIONS},
            overlap=config.options.overlap,
            steps=config.steps,
            stop_at_return=config.options.stop_at_return,
            changes=[f"{each.name} was {each.old} until step {each.actor_steps}" for each in changes],
            offline=config.offline,
            wrappers=wrappers_in_words(config),
            dataset_sha256=config.dataset_sha256,
        )

    def differences(self, new: "Identity", *aspects: Aspect) -> list[Difference]:
        """The values that `new` changes in these aspects. One that only one of the two records is no difference."""
        found = []
        for aspect in aspects:
            if aspect is Aspect.CODE:
                found += self._code_differences(new)
                continue
            old_values = self._values(aspect)
            for name, value in new._values(aspect).items():
                if aspect is Aspect.ENVIRONMENT and old_values.get(name) == _VERSION.sub("", str(value)):
                    continue  # An id without a version stands for any.
                if name in old_values and old_values[name] != value:
                    found.append(Difference(name, old_values[name], value))
        return found

    def _code_differences(self, new: "Identity") -> list[Difference]:
        found = []
        for role in self.fingerprints:
            if role not in new.fingerprints:  # Another number of wrappers is a difference of settings.
                continue
            old_hash, new_hash = self.fingerprints[role], new.fingerprints[role]
            if not are_comparable(old_hash, new_hash):
                old_hash, new_hash = self.file_hashes[role], new.file_hashes[role]
                if role == "environment" and self.environment and old_hash is None:
                    continue  # Its name is all that the run knows of it.
            if old_hash != new_hash:
                found.append(Difference(f"{role}_code", old_hash, new_hash))
        return found

    def _values(self, aspect: Aspect) -> dict[str, object]:
        task: dict[str, object] = {"env_arg": self.environment_arguments, "--wrapper": self.wrappers}
        by_aspect: dict[Aspect, dict[str, object]] = {
            Aspect.AGENT: {"agent": self.agent},
            Aspect.ENVIRONMENT: {"environment": self.environment} if self.environment else {},
            Aspect.SPECS: {"specs": self.specs},
            Aspect.SETTINGS: self.settings | self._data() | task,
            Aspect.SEED: {"seed": self.seed},
            Aspect.LAUNCH: self.launch,
            Aspect.BUDGET: {"steps": self.steps, "stop_at_return": self.stop_at_return},
        }
        return by_aspect[aspect]

    def _data(self) -> dict[str, object]:
        return {"dataset_sha256": self.dataset_sha256[:8]} if self.dataset_sha256 else {}

    def without_seed(self) -> dict[str, object]:
        """The values that all seeds of one experiment share, under the names that a report shows."""
        return {
            "environment": self.environment or self.environment_function or "a script's environment",
            "agent": self.label,
            **{f"env_arg {name}": value for name, value in self.environment_arguments.items()},
            "wrappers" if "wrapper" in self.settings else "wrapper": " ".join(self.wrappers) or None,
            "networks": self.networks,
            "eval_environment": self.eval_environment,
            **{f"{role}_code": self._short_hash(role) for role in self.fingerprints},
            "spaces": self.spaces,
            "updates" if self.offline else "steps": self.steps,
            **self.settings,
            **self._data(),
            **self.launch,
            "overlap": self.overlap,
            "stop_at_return": self.stop_at_return,
            "eval_max_steps": self.eval_max_steps,
            "changes": "; ".join(self.changes) or None,
        }

    def _short_hash(self, role: str) -> str | None:
        digest = self.fingerprints[role] or self.file_hashes[role]
        return digest and digest.rpartition(":")[2][:8]


def short_name(name: str) -> str:
    """A name that survives a move: `/a/env.py:make` is `env.py:make`, and `module:Task-v0` is `Task-v0`."""
    where, _, last = name.rpartition(":")
    if where and not last.isidentifier():
        return last
    return f"{Path(where).name}:{last}" if where.endswith(".py") else name


def _in_words(factory: FactoryRecord | None) -> str | None:
    if factory is None:
        return None
    name = short_name(factory.name or factory.reference or "a script's")
    if factory.arguments:
        return f"{name} {privacy.shareable_arguments(factory.arguments)}"
    return name + _arguments_in_words(factory)


def wrappers_in_words(config: RunConfig) -> list[str]:
    """Each of a run's wrappers without its module, as in `TimeLimit(max_episode_steps=50)`."""
    return [
        (wrapper.reference or "a script's").rpartition(":")[2] + _arguments_in_words(wrapper)
        for wrapper in config.wrappers
    ]


def _arguments_in_words(factory: FactoryRecord) -> str:
    if not factory.partial:
        return ""
    arguments, keywords = ast.literal_eval(factory.partial)
    words = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in sorted(keywords.items()))]
    return privacy.shareable_call(f"({', '.join(words)})")


def has_work_left(saved: Identity, summary: RunResult | None, wanted: Identity) -> bool:
    """Whether a run that ended with this summary must go on, to become the run that is wanted."""
    if summary is None:
        return True
    if summary.status == "finished" and summary.counts().position(wanted.offline) >= wanted.steps:
        return False
    return not summary.stopped_early or bool(saved.differences(wanted, Aspect.BUDGET))
