"""Describes a builder or a factory for a run's record, and loads it again from there."""

import ast
import contextlib
import functools
import inspect
import json
import logging
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium

from acmekit import acme_compat, protocols, references, settings
from acmekit.builders import WrapperBuilder, registry, stacks
from acmekit.envs import NamedEnvironment
from acmekit.errors import UsageError
from acmekit.runs import RunDirectory
from acmekit.runs.code import imports, kept, scripts, sources
from acmekit.runs.code.fingerprint import Fingerprint, fingerprint
from acmekit.runs.record import BuilderRecord, FactoryRecord, short_name

if TYPE_CHECKING:
    from acmekit.config.experiment import Experiment

_log = logging.getLogger(__name__)


def of_builder(builder: protocols.Builder, directory: RunDirectory) -> BuilderRecord:
    """The record of a builder's agent. Its label and its settings include those of the wrappers around it."""
    agent = stacks.unwrap(builder).agent
    code = _fingerprint_of(agent, acme_compat.config_of(agent), registry.settings_of(agent))
    return _builder_record(agent, code, registry.label(builder), registry.recorded_settings(builder), directory)


def of_agent_wrapper(wrapper: WrapperBuilder[Any, Any], directory: RunDirectory) -> BuilderRecord:
    """The record of one wrapper's own code."""
    code = _fingerprint_of(wrapper, wrapper.wrapper_config, stacks.own_values(wrapper), wrapper.builder, wrapper.config)
    return _builder_record(wrapper, code, registry.own_label(wrapper), {}, directory)


def _fingerprint_of(builder: object, config: object, plain: Collection[str], *leaving_out: object) -> Fingerprint:
    """The fingerprint of a builder and its config, without the `plain` settings, which are compared one by one."""
    other_settings = {name: value for name, value in getattr(config, "__dict__", {}).items() if name not in plain}
    return fingerprint((builder, type(config), other_settings), config, *leaving_out)


def _builder_record(
    builder: protocols.Builder, code: Fingerprint, label: str, config: dict[str, object], directory: RunDirectory
) -> BuilderRecord:
    reference = None
    with contextlib.suppress(UsageError):
        reference = _builder_reference(builder)
    return BuilderRecord(
        name=type(builder).__name__,
        label=label,
        config=config,
        reference=reference,
        source=sources.describe(inspect.getmodule(type(builder)), directory),
        fingerprint=code.digest if code.has_users_code or reference is None else None,
    )


def is_record_of(record: BuilderRecord, builder_class: type) -> bool:
    """Whether a run recorded this very class. Of a builder that could not be imported, it has only the name."""
    if record.reference is None:
        return record.name == builder_class.__name__
    return short_name(record.reference) == short_name(references.reference_to(builder_class) or "")


def of_factory(factory: Callable[..., object], directory: RunDirectory) -> FactoryRecord:
    """The record of a factory of environments or of networks in the run in `directory`."""
    if isinstance(factory, NamedEnvironment):
        name = factory.full_name()
        where, function = name.rpartition(":")[0], factory.user_factory()
        module = references.module_at(where) if where else None
        source = sources.describe(module, directory) if function or references.is_users(module) else None
        code = fingerprint(function or name)
        digest = code.digest if code.has_users_code else None
        return FactoryRecord(name, factory.arguments, source=source, fingerprint=digest, preprocess=factory.preprocess)
    code = fingerprint(factory)
    reference = partial = None
    with contextlib.suppress(UsageError):
        partial = _literal_arguments(factory)
        reference = _reference(_function_of(factory))
    return FactoryRecord(
        reference=reference,
        source=sources.describe(inspect.getmodule(_function_of(factory)), directory),
        fingerprint=code.digest if code.has_users_code or partial or reference is None else None,
        partial=partial,
        id=code.environment_ids[0] if len(code.environment_ids) == 1 else None,
    )


def of_wrapper(wrapper: Callable[..., object], directory: RunDirectory) -> FactoryRecord:
    """The record of an environment's wrapper. A library's is told from others by its name and arguments alone."""
    record = of_factory(wrapper, directory)
    if record.reference and not fingerprint(wrapper).has_users_code:
        return FactoryRecord(reference=record.reference, partial=record.partial)
    return record


def warn_of_what_cannot_be_loaded(experiment: "Experiment") -> None:
    """Says which parts of an experiment only the script that made it will be able to supply, and why."""
    check_environment = functools.partial(_check_environment, builder=experiment.builder)
    agent, agent_wrappers = stacks.unwrap(experiment.builder)
    parts: list[tuple[str, object, Callable[[Any], object]]] = [
        *(("builder", builder, _builder_reference) for builder in (agent, *agent_wrappers)),
        ("network_factory", experiment.network_factory, _factory_reference),
        ("environment_factory", experiment.environment_factory, check_environment),
        ("eval_environment_factory", experiment.eval_environment_factory, check_environment),
        *(("wrapper", wrapper, _factory_reference) for wrapper in experiment.wrappers),
    ]
    names_by_reason: dict[str, list[str]] = {}
    for name, part, check in parts:
        try:
            if part is not None:
                check(part)
        except UsageError as error:
            names_by_reason.setdefault(str(error), []).append(name)
    for reason, names in names_by_reason.items():
        commands = "eval, resume and export" if {"builder", "network_factory"} & set(names) else "eval and resume"
        _log.warning(
            f"the commands {commands} will not be able to load this run's {' or '.join(dict.fromkeys(names))}: "
            f"{reason} In Python, load_policy, evaluate and run(..., resume=True) take the experiment itself."
        )


def _builder_reference(builder: protocols.Builder) -> str:
    """The reference to a builder's class. Raises `UsageError` unless that and the plain settings say all about it."""
    attributes = ["config"]
    for parameter in inspect.signature(type(builder)).parameters:
        if parameter != "config":
            attributes += [parameter, f"_{parameter}"]
    try:
        if wrappers := stacks.unwrap(builder).wrappers:
            twin = stacks.wrap(type(wrappers[-1]), wrappers[-1].builder, stacks.own_values(wrappers[-1]))
        else:
            twin = registry.build(type(builder), registry.settings_of(builder))
        is_same = all(getattr(twin, name, None) == getattr(builder, name, None) for name in attributes)
    except ValueError:  # The class refuses the settings alone, or an attribute is an array.
        is_same = False
    if not is_same:
        raise UsageError("it was given more than plain settings, and would need a subclass that supplies the rest.")
    return _reference(type(builder))


def _function_of(factory: Callable[..., object]) -> Callable[..., object]:
    return factory.func if isinstance(factory, functools.partial) else factory


def _factory_reference(factory: Callable[..., object]) -> str:
    """The reference to a function. Raises `UsageError` unless that and any partial's arguments can be written down."""
    reference = _reference(_function_of(factory))
    _literal_arguments(factory)
    return reference


def _literal_arguments(factory: Callable[..., object]) -> str | None:
    """A partial's arguments as a literal, or None for another function. Raises `UsageError` if they have none."""
    if not isinstance(factory, functools.partial):
        return None
    arguments = (factory.args, factory.keywords)
    for literal in (repr(arguments), re.sub(r"\binf\b", "1e999", repr(arguments))):  # `inf` is a name, not a literal.
        with contextlib.suppress(ValueError, SyntaxError):
            if ast.literal_eval(literal) == arguments:
                return literal
    raise UsageError("it is a partial with arguments other than numbers, text and collections of these.")


def _check_environment(factory: Callable[..., object], builder: protocols.Builder) -> None:
    """Raises `UsageError`, with the reason, if another process could not build this environment."""
    if isinstance(factory, NamedEnvironment):
        # The file of the user's own builder is loaded first, and may be what registers the id.
        is_bare_id = ":" not in factory.name and not references.is_users(type(stacks.unwrap(builder).agent))
        if is_bare_id and fingerprint(factory.name).has_users_code:
            raise UsageError(f"only this script registers {factory.name}, so name it as module:{factory.name}.")
        try:
            json.dumps(factory.arguments)
        except (TypeError, ValueError):
            raise UsageError("it has arguments that JSON cannot hold.") from None
        return
    where, _, name = _factory_reference(factory).rpartition(":")
    if not references.is_script(inspect.getmodule(_function_of(factory))):
        return
    own_ids = list(filter(_is_defined_by_the_script, fingerprint(factory).environment_ids))
    if own_ids and not any("register" in ast.unparse(each) for each in scripts.statements_for(Path(where), name)):
        raise UsageError(f"the script registers {own_ids[0]} as it runs, and would need to at its top level.")


def _is_defined_by_the_script(environment_id: str) -> bool:
    entry_point = gymnasium.spec(environment_id).entry_point
    if isinstance(entry_point, str):
        return entry_point.startswith("__main__:")
    return references.is_script(inspect.getmodule(entry_point))


def _reference(thing: object) -> str:
    reference = references.reference_to(thing)
    if reference is None:
        raise UsageError("it is not defined at the top level of a file. Put it in one, and import it.")
    if references.is_script(inspect.getmodule(thing)):
        where, _, name = reference.rpartition(":")
        scripts.statements_for(Path(where), name)  # It raises for a definition that it could not load.
    return reference


def load(record: BuilderRecord | FactoryRecord, what: str, directory: RunDirectory) -> Any:
    """The builder's class or the factory that a run recorded. `what` is its name in the error if it cannot be had."""
    if isinstance(record, FactoryRecord) and record.name is not None:
        return NamedEnvironment(_relocated(record.name, record.source, directory), record.arguments, record.preprocess)
    try:
        if record.reference is None:
            raise UsageError("it exists only in the script that started the run.")
        reference = _relocated(record.reference, record.source, directory)
        if record.source and record.source.get("is_script"):
            where, _, name = reference.rpartition(":")
            code = kept.in_use()
            copy = code.copy_of(Path(where)) if code else None
            found: Any = scripts.load(Path(where), name, record.source["package"], copy)
        else:
            found = references.resolve(reference)
    except UsageError as error:
        raise UsageError(
            f"the {what} of this run cannot be imported: {str(error).splitlines()[0]}\n"
            f"In Python, pass the experiment: acmekit.load_policy({str(directory)!r}, experiment=experiment)\n"
            f"or acmekit.run(experiment, out={str(directory)!r}, resume=True)"
        ) from None
    if isinstance(record, FactoryRecord) and record.partial:
        arguments, keywords = record.partial_arguments()
        return functools.partial(found, *arguments, **keywords)
    return found


def require_unedited_networks(record: FactoryRecord, origin: RunDirectory) -> None:
    """Refuses to put the weights of the run in `origin`, unasked, into a network that has been edited since."""
    source = record.source
    if source is None or "files" not in source:
        return
    path = sources.locate(source, origin)
    if path and sources.is_edited(source, path):
        copy = (sources.copy_root(source, origin) or origin.path) / sources.name_of(source)
        raise UsageError(
            f"{path}, or a module that it imports, has changed since it made the networks of {origin}.\n"
            f"Say which to use with {settings.spelled('network')}: a function of that file, or of its copy {copy}."
        )


def _relocated(reference: str, source: sources.SourceFile | None, directory: RunDirectory) -> str:
    """A reference to the user's file where it is now. This also puts the file's imports within reach."""
    where, _, name = reference.rpartition(":")
    if source is None or not sources.is_users(source):
        return reference
    if (code := kept.in_use()) and code.has(source):
        return code.reference(reference, source)
    package = source.get("package", "" if where.endswith(".py") else where.rpartition(".")[0])
    path = sources.locate(source, directory, name)
    if path is None:
        return reference
    copy = sources.copy_root(source, directory)
    if copy and path.is_relative_to(copy) and not source["relative"].startswith(f"code/{copy.name}/"):
        _log.warning(f"{source['file']} is gone or no longer has {name}, so the run's copy of it is used")
    for root in (imports.root_of(path, package), copy):
        if root and str(root) not in sys.path:
            sys.path.append(str(root))
    return f"{path}:{name}" if where.endswith(".py") else reference
