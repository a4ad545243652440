"""config.json: what a run trains, and how."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from acmekit.errors import UsageError, one_line
from acmekit.runs import files, migrate
from acmekit.runs.code.sources import SourceFile
from acmekit.runs.directory import RunDirectory
from acmekit.runs.options import Options


@dataclasses.dataclass(frozen=True)
class BuilderRecord:
    """A builder, written down."""

    name: str
    """The name of its class."""
    config: dict[str, object]
    """Its config's plain settings."""
    reference: str | None = None
    """Where its class is imported from, or None if the class and the settings cannot make it again."""
    source: SourceFile | None = None
    fingerprint: str | None = None
    """The hash of its code. None where all of that is a library's, or where it is not known."""
    label: str = ""
    """What the run calls its agent: the algorithm that its settings choose. By default, after its class."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or self.name.removesuffix("Builder"))


@dataclasses.dataclass(frozen=True)
class FactoryRecord:
    """A factory of environments or networks, or a wrapper, written down: a name with arguments, or else a function."""

    name: str | None = None
    arguments: dict[str, object] = dataclasses.field(default_factory=dict)
    reference: str | None = None
    """Where the function is imported from, or None if it exists only in a script."""
    source: SourceFile | None = None
    fingerprint: str | None = None
    """The hash of its code. None where all of that is a library's, or where it is not known."""
    partial: str | None = None
    """The positional and keyword arguments that `functools.partial` gave the function, as a Python literal."""
    id: str | None = None
    """The Gymnasium id that the function names, if it names just one."""
    preprocess: bool = True
    """Whether a named Atari game is preprocessed."""

    def to_json(self) -> dict[str, object]:
        """Its entry in config.json."""
        code = {"source": self.source, "fingerprint": self.fingerprint}
        if self.name is None:
            return {"reference": self.reference, "partial": self.partial, "id": self.id, **code}
        return {"name": self.name, "arguments": self.arguments, "preprocess": self.preprocess, **code}


@dataclasses.dataclass(frozen=True)
class Change:
    """A setting, a fingerprint or the hash of a file that was different after a resume."""

    actor_steps: int
    """The step from which the new value held."""
    name: str
    old: object
    new: object


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The content of config.json. Every setting is in the form that JSON gives it, so a tuple is a list."""

    builder: BuilderRecord
    environment: FactoryRecord
    eval_environment: FactoryRecord | None
    networks: FactoryRecord | None
    steps: int
    seed: int
    options: Options
    spaces: dict[str, object]
    """The environment's own spaces, from which a policy is loaded without it."""
    specs: dict[str, str]
    """The shape and type of each observation, action and reward, in words."""
    versions: dict[str, str | None]
    changes: list[Change] = dataclasses.field(default_factory=list)
    """What resuming has changed, oldest first."""
    offline: bool = False
    """Whether the agent learns from fixed data. `steps`, and those of `changes`, then count updates."""
    wrappers: list[FactoryRecord] = dataclasses.field(default_factory=list)
    """Those put around the environments, innermost first."""
    preset: str | None = None
    """The preset with which the run began, as in "dqn CartPole-v1"."""
    given: list[str] = dataclasses.field(default_factory=list)
    """The settings that a flag, a keyword or a config file has given, at any launch."""
    run_shares: list[str] = dataclasses.field(default_factory=list)
    """The schedules that came from that preset, and so follow the run's length."""
    dataset_sha256: str | None = None
    """The hash of the files of the agent's data set, if it has one."""

    def code(self) -> dict[str, BuilderRecord | FactoryRecord]:
        """The records of all that may be the user's code, by role. A role that the run lacks has an empty one."""
        return {
            "agent": self.builder,
            "environment": self.environment,
            "eval_environment": self.eval_environment or FactoryRecord(),
            "networks": self.networks or FactoryRecord(),
            **{f"wrapper_{number}": record for number, record in enumerate(self.wrappers, 1)},
        }

    @classmethod
    def read(cls, directory: RunDirectory) -> "RunConfig":
        """The config of the run in a directory, in the current format. Raises `UsageError` if there is none."""
        content = directory.config()
        try:
            return cls.from_json(migrate.to_current_format(content))
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(
                f"{directory.path / 'config.json'} is damaged ({one_line(error)}).\n"
                "Restore a copy, or use another --out."
            ) from error

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "RunConfig":
        """Reads what `to_json` gave."""
        return cls(
            builder=files.from_json(BuilderRecord, content["builder"]),
            environment=files.from_json(FactoryRecord, content["environment"]),
            eval_environment=_optional_factory(content.get("eval_environment")),
            networks=_optional_factory(content.get("networks")),
            steps=content["steps"],
            seed=content["seed"],
            options=files.from_json(Options, content["options"]),
            spaces=content["spaces"],
            specs=content["specs"],
            versions=content["versions"],
            changes=[files.from_json(Change, change) for change in content["changes"]],
            offline=content["offline"],
            wrappers=[files.from_json(FactoryRecord, wrapper) for wrapper in content["wrappers"]],
            preset=content["preset"],
            given=content["given"],
            run_shares=content["run_shares"],
            dataset_sha256=content["dataset_sha256"],
        )

    def to_json(self) -> dict[str, object]:
        """The content of the file."""
        builder = self.builder
        return {
            "format_version": files.FORMAT_VERSION,
            "builder": {
                "name": builder.name,
                "label": builder.label,
                "reference": builder.reference,
                "config": builder.config,
                "source": builder.source,
                "fingerprint": builder.fingerprint,
            },
            "environment": self.environment.to_json(),
            "eval_environment": self.eval_environment and self.eval_environment.to_json(),
            "networks": self.networks and self.networks.to_json(),
            "steps": self.steps,
            "seed": self.seed,
            "options": dataclasses.asdict(self.options),
            "spaces": self.spaces,
            "specs": self.specs,
            "versions": self.versions,
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "offline": self.offline,
            "wrappers": [wrapper.to_json() for wrapper in self.wrappers],
            "preset": self.preset,
            "given": self.given,
            "run_shares": self.run_shares,
            "dataset_sha256": self.dataset_sha256,
        }


def _optional_factory(entry: Mapping[str, object] | None) -> FactoryRecord | None:
    return files.from_json(FactoryRecord, entry) if entry else None
