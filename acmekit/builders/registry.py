"""Builders by name: the built-in agents, installed plugins, and users' classes."""

import dataclasses
import inspect
import typing
from importlib import metadata
from typing import Any

from acmekit import references, specs
from acmekit.errors import UsageError, one_line, suggest

ENTRY_POINT_GROUP = "acmekit.builders"


def registered() -> dict[str, str]:
    """The reference of each builder that has a name. A plugin cannot take a built-in agent's."""
    entries = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.value.startswith("acmekit."))
    return {entry.name.lower(): entry.value for entry in entries}


def find(name: str) -> type:
    """The builder class for a registered name, `package.module:Class` or `file.py:Class`."""
    reference = name if ":" in name else registered().get(name.lower())
    if reference is None:
        agents = f"The agents are {', '.join(sorted(registered()))}; your own is file.py:Class."
        raise UsageError(f"unknown agent {name!r}. {suggest(name, registered())}".strip() + f"\n{agents}")
    if ":" not in reference:
        raise UsageError(f"the plugin {name} names only the module {reference}.\nIts entry point must be module:Class.")
    found = references.resolve(reference)
    if not (inspect.isclass(found) and hasattr(found, "make_replay_tables")):
        raise UsageError(f"{name} is not a builder.\nName a subclass of acmekit.builders.Builder.")
    return found


def config_class(builder_class: type) -> Any:
    """The most derived dataclass among `config_class` and the annotations of `config`, or None."""
    for cls in builder_class.__mro__:
        candidates = [vars(cls).get("config_class")]
        for annotated in (cls, vars(cls).get("__init__")):
            try:
                hint = typing.get_type_hints(annotated).get("config") if annotated else None
            except (NameError, TypeError):
                continue
            candidates += [hint, *typing.get_args(hint)]
        if found := [each for each in candidates if inspect.isclass(each) and dataclasses.is_dataclass(each)]:
            return max(found, key=lambda each: len(each.__mro__))
    return None


def build(builder_class: type, values: dict[str, Any]) -> Any:
    """A builder with these settings."""
    cls = config_class(builder_class)
    try:
        return builder_class(cls(**values)) if cls else builder_class()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot build {builder_class.__name__} from its settings: {one_line(error)}") from error


def check_fit(builder: Any, spec: specs.EnvironmentSpec) -> None:
    """Refuses an environment that the builder cannot learn, and names the agents that can."""
    kind = specs.MULTI_AGENT if spec.rewards.shape else specs.action_kind(spec.actions)
    name, kinds = type(builder).__name__, getattr(builder, "action_kinds", None)
    if kinds is not None and kind not in kinds:
        fitting = [agent for agent in sorted(registered()) if kind in _action_kinds(agent)]
        way_out = f"Use {' or '.join(fitting)}." if fitting else "Wrap it so that its action is one Discrete or Box."
        if specs.MULTI_AGENT in (kind, *kinds):
            has, trains = ("several agents", "one") if kind == specs.MULTI_AGENT else ("one agent", "several")
            raise UsageError(f"this environment has {has}, but {name} trains {trains}.\n{way_out}")
        raise UsageError(f"{name} needs {' or '.join(kinds)} actions, but this environment's are {kind}.\n{way_out}")
    if hasattr(builder, "check_environment"):
        builder.check_environment(spec)


def _action_kinds(name: str) -> tuple[str, ...]:
    try:
        return getattr(find(name), "action_kinds", None) or ()
    except UsageError:  # A broken plugin fits nothing.
        return ()
