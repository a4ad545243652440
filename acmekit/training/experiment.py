"""What to train: a builder, an environment and a number of steps."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from acmekit import acme_compat, protocols, references, settings
from acmekit.builders import registry
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.options import RunOptions
from acmekit.settings import setting, spelled
from acmekit.training import layering
from acmekit.training.run_state import Callback

_FUNCTIONS = ("environment_factory", "network_factory", "logger_factory", "eval_environment_factory", "on_evaluation")
_PASSED_ON = ("logger_factory", "eval_environment_factory", "on_evaluation", "callbacks")
_LENGTH_AND_SEED = {"max_num_actor_steps": "steps", "updates": "updates", "seed": "seed"}
_CODE = ("environment_factory", "wrappers", "network_factory")
_OTHER_NAMES = {"max_num_actor_steps": "steps", "wrappers": "wrapper", "network_factory": "network"}


@dataclasses.dataclass(frozen=True)
class Experiment(settings.Settings):
    """What `run` trains. It says nothing of processes, so the same one runs under every launcher."""

    builder: protocols.Builder
    environment_factory: Callable[..., object]
    """`(seed)`, returning a Gymnasium, dm_env or PettingZoo parallel environment."""
    max_num_actor_steps: int = setting(
        layering.DEFAULT_STEPS, "Environment steps, over all actors and environments.", minimum=1
    )
    seed: int = setting(0, "Seeds the weights, the exploration and the environments.", minimum=0)
    network_factory: Callable[..., object] | None = None
    """`(environment_spec)`, in place of the builder's `make_networks`."""
    logger_factory: Callable[..., protocols.Logger] | None = None
    """`(label, steps_key=None, instance=None)`, returning an Acme logger that is given every metric too."""
    eval_environment_factory: Callable[..., object] | None = None
    """Builds the environments in which the policy is evaluated, where they differ from those of training."""
    on_evaluation: Callable[[dict[str, Any]], object] | None = None
    """Given each evaluation's row, in the learner's process. Returning True finishes the run early."""
    updates: int | None = setting(
        None,
        f"For an offline agent, gradient updates, in place of steps. With none, {layering.DEFAULT_UPDATES:,}.",
        minimum=1,
    )
    _: dataclasses.KW_ONLY
    wrappers: Sequence[Any] = ()
    """Put around each environment, innermost first: classes, functions, or text such as "module:Class(key=value)"."""
    callbacks: Sequence[Callback] = ()
    """Each is given a `RunState` every `callback_every` steps and after each evaluation, in the learner's process."""
    options: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)
    """Keywords for `run`, which that function's own replace."""
    preset_options: Mapping[str, object] = dataclasses.field(default_factory=dict, hash=False)
    """Keywords for `run` that apply only to a new run, and only where no others are given."""
    resolved: layering.Resolved | None = dataclasses.field(default=None, repr=False, compare=False)
    """How `from_preset` or the command line came to these values. With None, they are all the user's own."""

    @classmethod
    def from_preset(
        cls,
        agent: str | type,
        environment: str | Callable[..., object],
        *,
        preset: bool = True,
        config: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> "Experiment":
        """The experiment that `acmekit train AGENT ENV` runs, with a keyword for each of its flags.

        Args:
            agent: A name such as "dqn" or "file.py:Class", or a builder's class.
            environment: A name such as "CartPole-v1", or a factory, which has no preset.
            preset: Whether to use the preset for this agent and environment, if there is one.
            config: A YAML, TOML or JSON file of settings.
            **keywords: `steps`, `seed`, the agent's settings and the run's options; `env_arg` as a dictionary,
                `wrapper` and `network`; and this class's own fields, such as `callbacks`.
        """
        builder_class = registry.find(agent) if isinstance(agent, str) else agent
        if not acme_compat.is_builder_class(builder_class):
            raise UsageError(f"agent must be a name such as 'dqn' or a builder's class, but it is {agent!r:.80}.")
        if not (isinstance(environment, str) or callable(environment)):
            raise UsageError(
                f"environment must be a name or a function that builds one, but it is {environment!r:.80}."
            )
        passed_on = {name: keywords.pop(name) for name in _PASSED_ON if name in keywords}
        given = {_OTHER_NAMES.get(name, name): value for name, value in keywords.items()}
        resolved = layering.resolve(
            layering.read_sources(builder_class, environment, given, RUN_FIELDS, preset, config)
        )
        return cls(**resolved.fields, **passed_on, resolved=resolved)

    def for_run(self, options: Mapping[str, object], resumed: RunDirectory | None) -> "Experiment":
        """The experiment with the settings that it left open decided again, now that its run is known.

        Args:
            options: The parsed options that the user gave, here and to `run`.
            resumed: The run that is continued.
        """
        if self.resolved is None:
            return self
        built, config = self.resolved.fields["builder"], acme_compat.config_of(self.builder)
        if type(config) is not type(acme_compat.config_of(built)):  # Another agent has been put in its place.
            return dataclasses.replace(self, resolved=None)
        sources = self.resolved.sources
        given = sources.given | self._edits(self.resolved) | layering.Layer(run=options)
        resolved = layering.resolve(sources._replace(given=given), layering.run_of(type(self.builder), resumed))
        builder, rebuilt = self.builder, resolved.fields["builder"]
        if changes := _changed_settings(builder, rebuilt):
            builder = rebuilt if builder is built else acme_compat.copy_with_settings(builder, changes)
        fields = {name: resolved.fields[name] for name in (*_LENGTH_AND_SEED, *_CODE)}
        return dataclasses.replace(self, builder=builder, **fields, resolved=resolved)

    def _edits(self, resolved: layering.Resolved) -> layering.Layer:
        """What `dataclasses.replace` has changed since the experiment was made. It counts as given."""
        edited = [name for name in (*_LENGTH_AND_SEED, *_CODE) if getattr(self, name) != resolved.fields[name]]
        return layering.Layer(
            agent=_changed_settings(resolved.fields["builder"], self.builder),
            run={_LENGTH_AND_SEED[name]: getattr(self, name) for name in edited if name in _LENGTH_AND_SEED},
            code={name: getattr(self, name) for name in edited if name in _CODE},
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
        if self.network_factory and not references.accepts(self.network_factory, None):
            network = getattr(self.network_factory, "func", self.network_factory)
            given = ", ".join(["the environment's spec", *getattr(self.network_factory, "keywords", ())])
            raise UsageError(
                f"the network function cannot be called with {given}.\nIts parameters are {inspect.signature(network)}."
            )
        object.__setattr__(self, "wrappers", layering.as_wrappers(self.wrappers))
        object.__setattr__(self, "callbacks", as_callbacks(self.callbacks))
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
        return (self.updates or layering.DEFAULT_UPDATES) if self.is_offline else self.max_num_actor_steps


def _changed_settings(old: protocols.Builder, new: protocols.Builder) -> dict[str, object]:
    """The new builder's value of each setting in which two builders with one kind of config differ."""
    before, now = acme_compat.config_of(old), acme_compat.config_of(new)
    names = settings.describe(type(now)) if dataclasses.is_dataclass(now) else {}
    return {name: getattr(now, name) for name in names if getattr(now, name) != getattr(before, name)}


def as_callbacks(given: Any) -> tuple[Callback, ...]:
    """Callbacks, given as one or a list of them."""
    callbacks = tuple(given) if isinstance(given, list | tuple) else (given,)
    for callback in callbacks:
        if isinstance(callback, type) or not (callable(callback) and references.accepts(callback, None)):
            raise UsageError(f"a callback must be a function of one argument, a RunState, but it is {callback!r:.80}.")
    return callbacks


_OWN_FIELDS = settings.describe(Experiment)
RUN_FIELDS = {
    "steps": _OWN_FIELDS["max_num_actor_steps"]._replace(name="steps"),
    "updates": _OWN_FIELDS["updates"],
    "seed": _OWN_FIELDS["seed"],
    **settings.describe(RunOptions),
}
"""The settings that every agent has."""
