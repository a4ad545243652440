"""Builders by name: the built-in agents, installed plugins, and users' classes."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from importlib import metadata

from acmekit import acme_compat, protocols, references, settings, specs
from acmekit.errors import UsageError, one_line, suggest

ENTRY_POINT_GROUP = "acmekit.builders"
# A plugin may have taken any later agent's name before acmekit did.
_RESERVED_NAMES = ("dqn", "impala", "maddpg", "r2d2", "sac")


def registered() -> dict[str, str]:
    """The reference of each builder that has a name. A plugin wins over a built-in agent, but for the first five."""
    entries = metadata.entry_points(group=ENTRY_POINT_GROUP)
    built_in = {entry.name.lower(): entry.value for entry in entries if entry.value.startswith("acmekit.")}
    plugins = {entry.name.lower(): entry.value for entry in entries if not entry.value.startswith("acmekit.")}
    return built_in | plugins | {name: built_in[name] for name in _RESERVED_NAMES if name in built_in}


def find(name: str) -> type:
    """The builder class for a registered name, `package.module:Class` or `file.py:Class`."""
    reference = name if ":" in name else registered().get(name.lower())
    if reference is None:
        agents = f"The agents are {', '.join(sorted(registered()))}; your own is file.py:Class."
        problem = f"unknown agent {name!r}. {suggest(name, registered())}".strip()
        raise UsageError(f"{problem}\n{agents}")
    if ":" not in reference:
        raise UsageError(f"the plugin {name} names only the module {reference}.\nIts entry point must be module:Class.")
    found = references.resolve(reference)
    if not acme_compat.is_builder_class(found):
        raise UsageError(f"{name} is not a builder.\nName a subclass of acmekit.builders.Builder.")
    return found


def config_class(builder_class: type) -> type | None:
    """The most derived dataclass among `config_class` and the annotations of `config`, or None."""
    for cls in builder_class.__mro__:
        if found := _declared_configs(cls):
            return max(found, key=lambda each: len(each.__mro__))
    return None


def _declared_configs(cls: type) -> list[type]:
    """The dataclasses that a class names as its config: in `config_class`, an annotation or its constructor."""
    candidates = [vars(cls).get("config_class")]
    for annotated in (cls, vars(cls).get("__init__")):
        if annotated is None:
            continue
        try:
            hint = typing.get_type_hints(annotated).get("config")
        except (NameError, TypeError):
            continue
        candidates += [hint, *typing.get_args(hint)]
    return [each for each in candidates if inspect.isclass(each) and dataclasses.is_dataclass(each)]


def config_fields(builder_class: type) -> dict[str, settings.Field]:
    """The settings of a builder's config, by name. A builder without a config has none."""
    cls = config_class(builder_class)
    return settings.describe(cls) if cls else {}


def build(builder_class: type, values: Mapping[str, object]) -> protocols.Builder:
    """A builder with these settings."""
    cls = config_class(builder_class)
    try:
        return builder_class(cls(**values)) if cls else builder_class()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build {builder_class.__name__} from its settings: {one_line(error)}") from error


def check_fit(builder: protocols.Builder, spec: specs.EnvironmentSpec, action_space: str | None = None) -> None:
    """Refuses an environment that the builder cannot learn, and names the agents that can.

    `action_space` is the space as the environment wrote it, for the message.
    """
    handled = acme_compat.action_kinds_of(builder)
    kind = specs.MULTI_AGENT if spec.rewards.shape else specs.action_kind(spec.actions)
    if handled is not None and kind not in handled:
        raise UsageError(f"{_mismatch(type(builder).__name__, handled, kind, action_space)}\n{_way_out(kind)}")
    acme_compat.check_environment(builder, spec)


def _mismatch(name: str, handled: tuple[str, ...], kind: str, action_space: str | None) -> str:
    if kind == specs.MULTI_AGENT:
        return f"this environment has several agents, but {name} trains one."
    if specs.MULTI_AGENT in handled:
        return f"this environment has one agent, but {name} trains several."
    written = f": {action_space}" if action_space else ""
    return f"{name} needs {' or '.join(handled)} actions, but this environment's are {kind}{written}."


def _way_out(kind: str) -> str:
    classes = {agent: find(agent) for agent in sorted(registered()) if kind in _action_kinds(agent)}
    # A variant, such as rainbow, goes without saying.
    fitting = [agent for agent, cls in classes.items() if not set(cls.__mro__[1:]) & set(classes.values())]
    if fitting:
        return f"Use {' or '.join(fitting)}."
    if kind == "integer Box":
        return (
            "If the integers are choices, declare them as Discrete or MultiDiscrete, which take a `start`. "
            "If they are amounts, declare a Box of float32, and round the action in step()."
        )
    return "Wrap it so that its action is one Discrete, MultiDiscrete or Box of floats."


def _action_kinds(name: str) -> tuple[str, ...]:
    try:
        builder_class = find(name)
    except UsageError:  # A broken plugin fits nothing.
        return ()
    if acme_compat.is_offline(builder_class):  # Nor does an agent that would need a data set first.
        return ()
    return acme_compat.action_kinds_of(builder_class) or ()
